//! A job from its first attempt to its last: its record, its restarts, and its time limit.

mod attempt;
mod audit;
mod progress;
mod record;
mod recoveries;
mod resizes;
mod start;
mod state;
mod switch;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::mem::take;
use std::time::{Duration, Instant};

use podrun_console::{Error, FailureKind};
use podrun_layout::variables;
use podrun_log::debug;
use podrun_process::signals::{self, SUSPENDING};
use podrun_protocol::JobResult;
use podrun_rendezvous::{AttemptInfo, Report};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use self::audit::Audit;
pub use self::progress::Progress;
use self::record::RecordWriter;
use self::recoveries::Recoveries;
use self::resizes::Resizes;
use self::start::{Needs, prepare_attempt, prepare_first};
use self::state::JobState;
use crate::inbox::{Inbox, Message, cannot_start};
use crate::output::stdin::StdinForwarder;
use crate::setup::Prepared;
use crate::spec::{JobSpec, Resources};
use crate::supervision::failure::{Failure, out_of_time, stopped_by};
use crate::supervision::restarts::Restarts;
use crate::supervision::status::JobView;

/// The job stops this long before its allocation ends, or a quarter of the time left if that is less.
const TIME_TO_SAVE: Duration = Duration::from_secs(90);
/// Why a job does not go on after an eviction.
pub const NO_RESUME: &str =
    "it has no checkpoint that podrun can resume; with --restarts, it starts again";

/// Runs the job to its end. It takes over this process's signals, so call it before any thread
/// starts.
pub fn launch(spec: JobSpec) -> JobResult {
    let (mut job, prepared) = match open(spec) {
        Ok(both) => both,
        Err(error) => {
            // The cause stays out of the log, since it may quote an argument or a variable.
            debug!(
                "the set-up has failed with exit code {}, and no instance was started",
                error.code
            );
            return error.into();
        }
    };
    let result = run_attempts(&mut job, prepared);
    let ended = JobResult { result, record: job.record.id().map(Into::into) };
    debug!("the job has ended: {}", ended.word());
    job.record.finish(&ended);
    ended
}

/// Prepares the first attempt. Only a job that gets this far has a record.
fn open(mut spec: JobSpec) -> Result<(JobState, Prepared), Error> {
    let earlier = spec.earlier.take();
    let JobSpec { resources: Resources { hosts, .. }, limits, .. } = &spec;
    let inbox = Inbox::open()?;
    if spec.is_detached {
        rustix::process::setsid().map_err(|error| cannot_start(error.into()))?;
    }
    let left = hosts.allocation.as_ref().and_then(|ours| (ours.time_left)(&ours.job_id));
    let allowed = left.map(|left| left - TIME_TO_SAVE.min(left / 4));
    let time_limit = limits.time.into_iter().chain(allowed).min();
    let mut job = JobState {
        record: RecordWriter::default(),
        restarts: Restarts::new(limits.restarts),
        recoveries: Recoveries::default(),
        resizes: Resizes::default(),
        attempt: AttemptInfo {
            has_mpi_ranks: hosts.uses_mpi,
            ..AttemptInfo::first().map_err(cannot_start)?
        },
        deadline: time_limit.and_then(|time| Instant::now().checked_add(time)),
        lost: vec![false; hosts.list.len()],
        inbox,
        stdin: StdinForwarder::default(),
        has_warned_of_mpi: false,
        has_adapter: false,
        is_sharded: false,
        cannot_resume: false,
        was_evicted: false,
        audit: Audit::default(),
        memory_advice: None,
        warned: HashSet::new(),
        spec,
    };
    earlier.map(|earlier| progress::take_over(&mut job, earlier)).transpose()?;
    let (prepared, meant) = prepare_first(&mut job)?;
    if job.attempt.first_instances == 0 {
        job.attempt.first_instances = meant.shape.num_instances;
    }
    (job.spec.check_layout)(&meant)?;
    Audit::check_layout(&job.spec, prepared.layout.shape.num_instances)?;
    job.spec.output.prepare(prepared.layout.shape.num_instances)?;
    if job.spec.is_recorded {
        job.record = RecordWriter::open(&job.spec, &prepared.layout, &job.inbox);
        // A detached job has no stderr, so the record's log gets the debug log too.
        let log = job.record.log.clone();
        podrun_log::redirect(move |line| {
            log.write(line);
            let _ = io::stderr().write_all(line.as_bytes());
        });
    }
    if job.spec.is_detached {
        detach(&mut job).map_err(cannot_start)?;
    }
    Ok((job, prepared))
}

fn detach(job: &mut JobState) -> io::Result<()> {
    if let (Some(all), Some(ours)) = (&mut job.spec.warnings, &job.spec.resources.hosts.allocation)
    {
        let note = "and so with the script or shell that holds it";
        all.push(format!("the job ends with {}'s allocation, {note}", ours.scheduler));
    }
    job.print_warnings();
    if job.record.id().is_none() {
        let pid = std::process::id();
        job.print(&format!("podrun: warning: the job's output is lost; `kill {pid}` stops it\n"));
    }
    writeln!(io::stdout(), "{}", job.record.id().unwrap_or_default())?;
    close_streams()
}

/// Lets go of stdin, stdout and stderr, for which whoever has started us may be waiting.
pub fn close_streams() -> io::Result<()> {
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&nothing).and(dup2_stderr(&nothing)).and(dup2_stdout(&nothing))?)
}

fn run_attempts(job: &mut JobState, mut prepared: Prepared) -> Result<(), Error> {
    loop {
        for reason in &prepared.not_repeatable {
            job.record.report(Report::not_repeatable(reason));
        }
        progress::publish(job);
        let ended = attempt::run(job, prepared).map_err(cannot_start)?;
        let (failure, may_restart) = job.audit.conclude(&mut job.spec, ended);
        if let Some(next) = switch::next_attempt(job, failure.as_ref())? {
            prepared = next;
            continue;
        }
        let Some(failure) = failure else { return check_options_taken(job) };
        let pause = announce_restart(job, &failure, may_restart)?;
        wait(job, pause)?;
        prepared = prepare_attempt(job, Needs::of_restart(job))?;
        job.attempt.generation += 1;
        job.record.restart(&prepared.layout);
    }
}

/// Returns the pause before the next attempt, or else the job's error.
fn announce_restart(
    job: &mut JobState,
    failure: &Failure,
    may_restart: bool,
) -> Result<Duration, Error> {
    let (Failure { mut error, at }, was_evicted) = (failure.clone(), take(&mut job.was_evicted));
    if let (FailureKind::OutOfMemory, Some(advice)) = (error.kind, &job.memory_advice) {
        error.cause += &format!("; {advice}");
    }
    let (pause, next) = if was_evicted && may_restart && job.can_resume() {
        (Duration::ZERO, "the job goes on with a new pod".into())
    } else {
        let pause = if may_restart { job.restarts.after(at) } else { Err(None) };
        let pause = pause.map_err(|why| {
            let why = why.or_else(|| was_evicted.then(|| NO_RESUME.into()));
            error.details.extend(why.map(|why| format!("podrun: no restart: {why}")));
            error.clone()
        })?;
        let Restarts { made, allowed, .. } = job.restarts;
        (pause, format!("restart {made} of {allowed} in {}", humantime::format_duration(pause)))
    };
    job.recoveries.begin(&job.record, failure, false);
    let cause = take(&mut error.cause);
    error.details.push(format!("podrun: warning: {cause}; {next}"));
    job.print(&error.report());
    Ok(pause)
}

fn check_options_taken(job: &JobState) -> Result<(), Error> {
    let is_given = |variable| job.spec.program.variables.iter().any(|(name, _)| name == variable);
    if is_given(variables::EXACT) && !job.has_adapter {
        return Err(Error::new(
            "--exact had no effect, since the program used no Trainer of Transformers or \
             Lightning, and no Accelerator; drop the option, or start Python without -I, -E or -S",
        ));
    }
    if is_given(variables::SHARD) && !job.is_sharded {
        return Err(Error::new(
            "--shard had no effect, since the program made no podrun.torch.Replicas that takes its \
             level; drop the option, or for Transformers, Lightning or Accelerate add --exact",
        ));
    }
    job.audit.check_taken(&job.spec)
}

/// Lets `time` pass between two attempts. A signal or the time limit is an error.
fn wait(job: &JobState, time: Duration) -> Result<(), Error> {
    let end = Instant::now() + time;
    let until = job.deadline.map_or(end, |deadline| deadline.min(end));
    let left = || until.saturating_duration_since(Instant::now());
    while let Ok(message) = job.inbox.messages.recv_timeout(left()) {
        match message {
            Message::Signal(signal) if SUSPENDING.contains(&signal) => signals::suspend(),
            Message::Signal(signal) => return Err(stopped_by(signal)),
            Message::StatusRequest(client) => JobView::default().send(vec![client]),
            _ => {}
        }
    }
    if until < end { Err(out_of_time()) } else { Ok(()) }
}
