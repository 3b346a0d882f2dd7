//! `podrun logs` and `podrun stop`, and how they and `podrun status` find a job.

use std::io::{self, ErrorKind};
use std::thread;
use std::time::Duration;

use clap::Args;
use podrun_console::{self as console, Error};
use podrun_kubernetes::RemoteJob;
use podrun_process::Handle;
use podrun_record::{LogFilter, Record, RecordDir, RecordStore};
use rustix::process::{Pid, Signal};

use crate::run::{InstanceList, instance_list};
use crate::stdout::print;
use crate::usage;

const POLL: Duration = Duration::from_millis(100);

#[derive(Args)]
#[command(after_help = "Example: podrun logs -f last")]
pub struct LogsOptions {
    /// The job's name, a part of it, or `last`
    #[arg(default_value = "last")]
    job: String,
    /// Go on until the job ends
    #[arg(short, long)]
    follow: bool,
    /// Show only these instances' lines, such as 0 or 0,2-3
    #[arg(long, value_name = "INSTANCES", value_parser = instance_list, allow_negative_numbers = true)]
    instance: Option<InstanceList>,
    /// Begin with the last COUNT lines
    #[arg(long, value_name = "COUNT", value_parser = usage::count, allow_negative_numbers = true)]
    tail: Option<usize>,
    /// Start each line with its time, in UTC
    #[arg(short, long)]
    timestamps: bool,
}

#[derive(Args)]
#[command(after_help = "Example: podrun stop last")]
pub struct StopOptions {
    /// The job's name, a part of it, or `last`
    job: String,
}

pub fn store() -> Result<RecordStore, Error> {
    RecordStore::locate().map_err(|error| Error::usage(format!("{error}; set PODRUN_HOME")))
}

pub fn find(name: &str) -> Result<RecordDir, Error> {
    let (store, name) = (store()?, name.trim());
    let mut entries = store.entries();
    let is_named =
        |entry: &RecordDir| entry.read().is_ok_and(|it| it.name.as_deref() == Some(name));
    let known = name
        .eq_ignore_ascii_case("last")
        .then_some(0)
        .or(entries.iter().position(|it| it.id == name));
    match known.or_else(|| entries.iter().position(is_named)) {
        Some(place) => entries = entries.into_iter().skip(place).take(1).collect(),
        None => entries.retain(|entry| entry.id.contains(name) && !name.is_empty()),
    }
    let place = store.path().display();
    match entries.len() {
        0 => Err(Error::usage(format!(
            "there is no job {name:?} in {place}; `podrun status` lists them"
        ))),
        1 => Ok(entries.remove(0)).inspect(RemoteJob::refresh),
        count => Err(Error::usage(format!("{name:?} fits {count} jobs; give more of the name"))),
    }
}

pub fn read(entry: &RecordDir) -> Result<Record, Error> {
    let unreadable = |error| format!("cannot read the record in {}: {error}", entry.path.display());
    entry.read().map_err(|error| Error::new(unreadable(error)))
}

/// Fails for a job of another host, whose record a shared home directory shows too.
pub fn check_is_here(record: &Record) -> Result<(), String> {
    let elsewhere = || format!("the job runs on host {}; give the command there", record.host);
    (record.host == podrun_net::host_name()).then_some(()).ok_or_else(elsewhere)
}

pub fn logs(options: &LogsOptions) -> Result<(), Error> {
    let entry = find(&options.job)?;
    if let (Some(list), Ok(record)) = (&options.instance, entry.read()) {
        let layouts = record.resizes.iter().map(|one| one.from.layout).chain([record.layout]);
        // A job on Kubernetes has no layout until it has started.
        let most = layouts.map(|layout| layout.instances).max().filter(|&most| most > 0);
        list.check("--instance", most.unwrap_or(usize::MAX))?;
    }
    let copy = || {
        let (mut log, instances) = (entry.log()?, options.instance.clone().map(|list| list.0));
        let mut shown = LogFilter::new(
            io::BufWriter::new(io::stdout()),
            instances,
            options.tail,
            options.timestamps,
        );
        if log.is_cut && options.tail.is_none() {
            console::note("this log is long, and only its newest lines are kept");
        }
        loop {
            let goes_on = options.follow && entry.is_live();
            log.copy_to(&mut shown).and_then(|()| shown.end_tail())?;
            if !goes_on {
                return io::Result::Ok(());
            }
            thread::sleep(POLL);
        }
    };
    match copy() {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Error::new(format!("cannot show the log: {error}")))
        }
        _ => Ok(()),
    }
}

fn await_end(entry: &RecordDir) {
    while entry.is_live() {
        thread::sleep(POLL / 10);
    }
}

pub fn stop(options: &StopOptions) -> Result<(), Error> {
    let entry = find(&options.job)?;
    let record = read(&entry)?;
    // Open it before checking the lock: while that is held, the pid cannot have been reused.
    let pid = Pid::from_raw(record.pid.cast_signed().max(0)).ok_or(rustix::io::Errno::SRCH);
    let launcher = pid.map_err(io::Error::from).and_then(Handle::open);
    if let Some(remote) = RemoteJob::of(&entry) {
        remote.stop()?;
        await_end(&entry);
        if entry.remote().is_some() {
            return Err(Error::new(
                "the job was told to stop, and is out of reach since; see `podrun status`",
            ));
        }
    } else if entry.is_live() {
        check_is_here(&record).map_err(Error::usage)?;
        // SIGCONT wakes a suspended launcher. It may fail, since the launcher may already be gone.
        let sent = launcher.and_then(|launcher| {
            launcher.signal(Signal::TERM).map(|()| _ = launcher.signal(Signal::CONT))
        });
        sent.map_err(|error| Error::new(format!("cannot signal its launcher: {error}")))?;
        await_end(&entry);
    }
    let ending = read(&entry)?.ending.map(|ending| ending.cause.unwrap_or(ending.result));
    let ending = ending.as_deref().unwrap_or("its launcher was killed");
    print(&format!("{} has ended: {ending}", entry.id))
}
