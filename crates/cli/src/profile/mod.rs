//! `podrun profile`: takes a few steps of a running job as one trace of all its instances.

mod trace_file;

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use podrun_console::{self as console, Error};
use podrun_kubernetes::RemoteJob;
use podrun_launcher::profile::{ProfilePart, ProfileRequest};
use podrun_net::message;
use podrun_protocol::InstanceTrace;
use podrun_record::RecordDir;
use podrun_rendezvous::{Activity, MAX_TRACE_EVENTS};

use crate::limits::positive_duration;
use crate::{jobs, stdout, usage};

#[derive(Args)]
#[command(after_help = "Example: podrun profile last --steps 5 -o trace.json")]
pub struct Options {
    /// The job's name, a part of it, or `last`
    #[arg(default_value = "last")]
    job: String,
    /// Steps to record
    #[arg(long, value_name = "COUNT", default_value = "3", value_parser = usage::positive, allow_negative_numbers = true)]
    steps: usize,
    /// After this time, write what has been recorded so far
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration, allow_negative_numbers = true)]
    timeout: Duration,
    /// The file to write [default: profile-JOB-STEP.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn receive_all(
    mut next: impl FnMut() -> Result<ProfilePart, Error>,
) -> Result<Vec<InstanceTrace>, Error> {
    std::iter::from_fn(|| next().and_then(|part| part).transpose()).collect()
}

fn record(entry: &RecordDir, request: ProfileRequest) -> Result<Vec<InstanceTrace>, Error> {
    let (record, id) = (jobs::read(entry)?, &entry.id);
    if let Some(remote) = RemoteJob::of(entry) {
        return receive_all(remote.profile(request)?);
    } else if !entry.is_live() {
        return Err(Error::usage(format!(
            "job {id} has ended; `podrun status {id}` shows where its time went"
        )));
    }
    jobs::check_is_here(&record).map_err(Error::usage)?;
    let socket = record.profile_socket.ok_or_else(|| {
        Error::new(format!("the podrun that started job {id} cannot profile; start it again"))
    })?;
    let silent = |error| {
        Error::new(format!("its launcher gave no answer ({error}); see `podrun status {id}`"))
    };
    let stream = request.send(&socket).map_err(silent)?;
    receive_all(|| message::receive(&stream).map_err(silent))
}

/// The numbers of the whole steps in `trace`.
fn steps_of(trace: &InstanceTrace) -> impl Iterator<Item = u64> {
    trace.events.iter().filter_map(|event| match event.activity {
        Activity::Step(step) => Some(step),
        _ => None,
    })
}

pub fn profile(Options { job, steps, timeout, output }: Options) -> Result<(), Error> {
    if let Some(path) = output.as_ref().filter(|it| it.is_file() && !trace_file::is_trace(it)) {
        let path = path.display();
        return Err(Error::usage(format!("{path} exists, and is no trace; choose another name")));
    }
    let entry = jobs::find(&job)?;
    let mut traces = record(&entry, ProfileRequest { steps: steps as u64, timeout })?;
    traces.sort_by_key(|trace| trace.instance);
    let first = traces.iter().flat_map(steps_of).min().unwrap_or(0);
    let path = output.unwrap_or_else(|| format!("profile-{}-{first}.json", entry.id).into());
    File::create(&path).and_then(|file| trace_file::write(file, &traces)).map_err(|error| {
        Error::new(format!("cannot write {}: {error}; choose another --output", path.display()))
    })?;
    if let Some(short) = traces.iter().find(|trace| steps_of(trace).count() < steps) {
        let why = match (short.is_full, traces.iter().find(|trace| trace.has_left)) {
            (true, _) => format!("a recording ends after {MAX_TRACE_EVENTS} events"),
            (_, Some(left)) => {
                format!("instance {} has ended; see `podrun status {}`", left.instance, entry.id)
            }
            _ => format!(
                "the job made no more within --timeout ({}); see `podrun status {}`",
                humantime::format_duration(timeout),
                entry.id
            ),
        };
        let (instance, count) = (short.instance, steps_of(short).count());
        console::note(format!(
            "instance {instance} has {count} of {steps} whole steps, since {why}"
        ));
    }
    console::note("open this file at https://ui.perfetto.dev");
    stdout::print(&path.display().to_string())
}
