//! `podrun resize`: asks a job's launcher for another layout, and waits for the outcome.

use clap::{ArgGroup, Args};
use podrun_console::Error;
use podrun_kubernetes::RemoteJob;
use podrun_launcher::resize::ResizeRequest;
use podrun_layout::InstanceCount;

use crate::hosts::HostAccess;
use crate::launching::instance_count;
use crate::{jobs, kubernetes, stdout};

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
    /// On Kubernetes: the pods that the job is to have [default: those that it has]
    #[arg(long, value_name = "H", group = "layout", conflicts_with = "hosts", value_parser = kubernetes::num_hosts, allow_negative_numbers = true)]
    num_hosts: Option<usize>,
}

pub fn resize(Options { job, num_instances, hosts, num_hosts }: Options) -> Result<(), Error> {
    let hosts = HostAccess { hosts, ..HostAccess::default() }.listed()?;
    let entry = jobs::find(&job)?;
    let (record, id) = (jobs::read(&entry)?, &entry.id);
    match (RemoteJob::of(&entry), &hosts, num_hosts) {
        (Some(_), Some(_), _) => {
            return Err(Error::usage(
                "the job runs on Kubernetes, which chooses the nodes; give --num-hosts",
            ));
        }
        (Some(remote), ..) => return stdout::print(&remote.resize(num_instances, num_hosts)?),
        (None, _, Some(_)) if entry.is_live() => {
            return Err(Error::usage(
                "--num-hosts is for a job on Kubernetes; name the hosts with -H",
            ));
        }
        (None, ..) => {}
    }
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
