//! `podrun status`: the list of jobs, or one job, live or ended.

use bytesize::ByteSize;
use clap::Args;
use podrun_console::{self as console, Error};
use podrun_kubernetes::RemoteJob;
use podrun_launcher::{InstanceView, JobView};
use podrun_record::{
    Extent, InstanceTimes, InstanceUsage, Record, RecordDir, Recovery, Resize, TIME_PARTS,
    TimeSplit, run_split,
};
use serde::Serialize;

use crate::jobs;
use crate::stdout::{print, table};

/// The number of newest jobs that are listed, in addition to all live ones.
const LISTED: usize = 20;
const COMMAND_CHARS: usize = 60;

#[derive(Args)]
#[command(after_help = "Example: podrun status last")]
pub struct Options {
    /// The job's name, a part of it, or `last`; without one, list the newest jobs
    job: Option<String>,
    /// List all jobs that have a record
    #[arg(long, conflicts_with = "job")]
    all: bool,
    /// Show it as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct JobStatus {
    state: String,
    folder: String,
    #[serde(flatten)]
    record: Record,
    live: Option<JobView>,
}

impl JobStatus {
    fn of(entry: &RecordDir) -> Result<Self, Error> {
        // The lock is checked first, so that a job which ends in between does not look lost.
        let (is_live, record) = (entry.is_live(), jobs::read(entry)?);
        let is_out_of_reach = !is_live && entry.remote().is_some();
        let is_queued = is_live && entry.remote().is_some() && record.layout.instances == 0;
        let state = match (is_out_of_reach, is_queued && record.ending.is_none()) {
            (true, _) => "unknown",
            (_, true) => "waiting",
            _ => record.state(is_live),
        }
        .to_owned();
        Ok(Self { state, folder: entry.path.display().to_string(), record, live: None })
    }

    fn with_live_view(entry: &RecordDir, warnings: &mut Vec<String>) -> Result<Self, Error> {
        let mut status = Self::of(entry)?;
        let view = match RemoteJob::of(entry) {
            _ if !entry.is_live() => return Self::of(entry),
            Some(remote) => remote.status(&mut status.record).map_err(|error| error.cause),
            None => {
                let view = fetch_live_view(&status.record);
                status = Self::of(entry)?;
                view
            }
        };
        let warn = |why| warnings.push(format!("podrun: warning: cannot ask the launcher: {why}"));
        Ok(Self { live: view.map_err(warn).ok(), ..status })
    }
}

pub fn status(options: &Options) -> Result<(), Error> {
    let mut warnings = Vec::new();
    let text = if let Some(name) = &options.job {
        let entry = jobs::find(name)?;
        let status = JobStatus::with_live_view(&entry, &mut warnings)?;
        if options.json { as_json(&status) } else { one(&status) }
    } else {
        let entries = jobs::store()?.entries().into_iter().inspect(RemoteJob::refresh).enumerate();
        let listed =
            entries.filter(|(place, entry)| options.all || *place < LISTED || entry.is_live());
        let mut all: Vec<_> = listed.filter_map(|(_, entry)| JobStatus::of(&entry).ok()).collect();
        all.reverse();
        if options.json { as_json(&all) } else { list(&all) }
    };
    print(&text)?;
    warnings.iter().for_each(|line| console::print(&format!("{line}\n")));
    Ok(())
}

fn fetch_live_view(record: &Record) -> Result<JobView, String> {
    let fetch = || JobView::fetch(record.socket.as_deref().unwrap_or_default());
    jobs::check_is_here(record).and_then(|()| fetch().map_err(|error| error.to_string()))
}

fn as_json(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("all keys are strings")
}

/// The command with control characters escaped, so that it stays one line on a terminal.
fn command(record: &Record) -> String {
    let quoted =
        |word: &String| match word.contains(|one: char| one.is_whitespace() || one.is_control()) {
            true => format!("{word:?}"),
            false => word.clone(),
        };
    record.command.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

fn seconds(secs: Option<f64>) -> String {
    secs.map_or_else(|| "-".into(), |secs| format!("{secs:.1} s"))
}

fn list(all: &[JobStatus]) -> String {
    let row = |JobStatus { state, record, .. }: &JobStatus| {
        let time = seconds(record.ending.as_ref().map(|ending| ending.secs));
        let command = command(record).chars().take(COMMAND_CHARS).collect();
        let name = record.name.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        [format!("{}{name}", record.id), state.clone(), time, record.layout.to_string(), command]
    };
    table(["job", "state", "time", "layout", "command"], all.iter().map(row))
}

fn one(JobStatus { state, folder, record, live }: &JobStatus) -> String {
    let ending = record.ending.as_ref();
    let cause = ending.and_then(|ending| ending.cause.as_ref()).map(|cause| format!(": {cause}"));
    let versions = record.versions.iter().map(|(name, version)| format!("{name} {version}"));
    let metric = |(name, value): (&String, &Option<f64>)| {
        format!("{}={}", name.escape_debug(), value.unwrap_or(f64::NAN) as f32)
    };
    let whole = run_split(record).map(|parts| format!(": {parts}")).unwrap_or_default();
    let extent = Extent { layout: record.layout, hosts: record.hosts.clone() };
    let facts = [
        ("job", record.id.clone()),
        ("name", record.name.clone().unwrap_or_default()),
        ("state", format!("{state}{}", cause.unwrap_or_default())),
        ("command", command(record)),
        ("directory", record.directory.clone()),
        ("commit", record.git_commit.clone().unwrap_or_default()),
        ("layout", if record.layout.instances > 0 { extent.to_string() } else { String::new() }),
        ("started", record.started.clone()),
        ("time", ending.map(|ending| seconds(Some(ending.secs)) + &whole).unwrap_or_default()),
        ("restarts", if record.restarts > 0 { record.restarts.to_string() } else { String::new() }),
        ("versions", versions.collect::<Vec<_>>().join(", ")),
        ("metrics", record.metrics.iter().map(metric).collect::<Vec<_>>().join(" ")),
        ("saved", record.checkpoint.clone().unwrap_or_default().replace(char::is_control, " ")),
        ("record", folder.clone()),
    ];
    let facts = facts.iter().filter(|(_, value)| !value.is_empty());
    let mut parts =
        vec![facts.map(|(name, value)| format!("{name:10}{value}")).collect::<Vec<_>>().join("\n")];
    if !record.not_repeatable.is_empty() {
        let line =
            |reason: &String| format!("not repeatable: {}", reason.replace(char::is_control, " "));
        parts.push(record.not_repeatable.iter().map(line).collect::<Vec<_>>().join("\n"));
    }
    if !record.recoveries.is_empty() {
        parts.push(recoveries(&record.recoveries));
    }
    if !record.resizes.is_empty() {
        parts.push(resizes(&record.resizes));
    }
    match live {
        Some(view) => {
            parts.push(running(&view.instances));
            parts.extend(times(&view.times, true, true));
            parts.push(view.report.join("\n"));
        }
        None if record.instances.is_empty() => {}
        None => {
            parts.push(ended(&record.instances));
            parts.extend(times(&TimeSplit::of(record), false, record.start_up_secs.is_some()));
        }
    }
    parts.join("\n\n")
}

fn step(step: Option<u64>) -> String {
    step.map_or_else(|| "-".into(), |step| step.to_string())
}

fn recoveries(all: &[Recovery]) -> String {
    let row = |one: &Recovery| {
        let how = if one.is_in_place { "in place" } else { "restart" }.into();
        let [secs, to_join] = [one.secs, one.secs_to_join].map(seconds);
        let cause = one.cause.replace(char::is_control, " ");
        [how, step(one.step), step(one.steps_again), secs, to_join, cause]
    };
    let header = ["recovery", "after step", "steps again", "next step", "all back", "cause"];
    table(header, all.iter().map(row))
}

fn resizes(all: &[Resize]) -> String {
    let row = |Resize { cause, step, from, to, secs, failure }: &Resize| {
        let failure = failure.as_ref().map(|why| format!("; failed: {why}")).unwrap_or_default();
        let cause = format!("{cause}{failure}").replace(char::is_control, " ");
        [from.to_string(), to.to_string(), step.to_string(), seconds(*secs), cause]
    };
    table(["resize from", "to", "after step", "next step", "cause"], all.iter().map(row))
}

fn running(instances: &[InstanceView]) -> String {
    let row = |one: &InstanceView| {
        let host = one.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let speed = one.steps_per_sec.map_or_else(|| "-".into(), |speed| format!("{speed:.2}"));
        let (cpu, memory) = (format!("{:.0}%", one.cpu_percent), ByteSize(one.memory_bytes));
        let pid = format!("{}{host}", one.pid);
        [one.instance.to_string(), pid, step(one.step), speed, cpu, memory.to_string()]
    };
    table(["instance", "pid", "step", "steps/s", "CPU", "memory"], instances.iter().map(row))
}

fn ended(instances: &[InstanceUsage]) -> String {
    let row = |one: &InstanceUsage| {
        let memory = ByteSize(one.peak_memory_bytes).to_string();
        [one.instance.to_string(), step(one.step), memory, seconds(Some(one.cpu_secs))]
    };
    table(["instance", "step", "peak memory", "CPU"], instances.iter().map(row))
}

/// Returns the table, and what to change if the program has made steps.
fn times(split: &TimeSplit, as_shares: bool, has_steps: bool) -> Vec<String> {
    let row = |InstanceTimes { instance, secs, .. }: &InstanceTimes| {
        let total = secs.iter().sum::<f64>().max(1e-9);
        let cell = |secs: f64| {
            if as_shares { format!("{:.0}%", 100.0 * secs / total) } else { seconds(Some(secs)) }
        };
        std::array::from_fn::<_, 8, _>(|at| {
            if at == 0 { instance.to_string() } else { cell(secs[at - 1]) }
        })
    };
    let header = std::array::from_fn(|at| if at == 0 { "instance" } else { TIME_PARTS[at - 1] });
    let shown = (!split.0.is_empty()).then(|| table(header, split.0.iter().map(row)));
    shown.into_iter().chain(split.advice().filter(|_| has_steps)).collect()
}
