//! `podrun resize`: asks a job's launcher for another layout, and waits for the outcome.

use clap::{ArgGroup, Args};
use podrun_console::Error;
use podrun_launcher::resize::ResizeRequest;
use podrun_layout::InstanceCount;

use crate::hosts::HostAccess;
use crate::launching::instance_count;
use crate::{jobs, stdout};

#[derive(Args)]
#[command(after_help = "Example: podrun resize last -n 8 -H node0,node1")]
#[command(group = ArgGroup::new("layout").required(true).multiple(true))]
pub struct Options {
    /// The job's name, a part of it, or `last`
    job: String,
    /// Processes that the job is to have, each with as many replicas as before [default: the job's own -n]
    #[arg(short = 'n', long, value_name = "N|auto", group = "layout", value_parser = instance_count, allow_negative_numbers = true)]
    num_instances: Option<InstanceCount>,
    /// All hosts that the job is to have, such as a,b[0-3] [default: those that it has]
    #[arg(short = 'H', long = "host", alias = "hosts", value_name = "HOSTS", group = "layout")]
    hosts: Vec<String>,
}

pub fn resize(Options { job, num_instances, hosts }: Options) -> Result<(), Error> {
    let hosts = HostAccess { hosts, ..HostAccess::default() }.listed()?;
    let entry = jobs::find(&job)?;
    let (record, id) = (jobs::read(&entry)?, &entry.id);
    if !entry.is_live() {
        return Err(Error::usage(format!("job {id} has ended; start it again on the new layout")));
    }
    jobs::check_is_here(&record).map_err(Error::usage)?;
    let socket = record.resize_socket.ok_or_else(|| {
        Error::new(format!(
            "the podrun that started job {id} cannot resize; stop it, and start it again"
        ))
    })?;
    let answer =
        ResizeRequest { instances: num_instances, hosts }.send(&socket).map_err(|error| {
            Error::new(format!("its launcher gave no answer ({error}); see `podrun status {id}`"))
        })?;
    stdout::print(&answer?)
}
