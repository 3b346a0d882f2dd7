//! A job from its first attempt to its last: its record, its restarts, and its time limit.

mod attempt;
mod audit;
mod record;
mod recoveries;
mod resizes;
mod start;
mod state;
mod switch;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use podrun_console::{Error, FailureKind};
use podrun_layout::variables;
use podrun_log::debug;
use podrun_process::signals::{self, SUSPENDING};
use podrun_protocol::JobResult;
use podrun_rendezvous::{AttemptInfo, Report};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use self::audit::Audit;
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
fn open(spec: JobSpec) -> Result<(JobState, Prepared), Error> {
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
        audit: Audit::default(),
        memory_advice: None,
        warned: HashSet::new(),
        spec,
    };
    let (prepared, meant) = prepare_first(&mut job)?;
    job.attempt.first_instances = meant.shape.num_instances;
    (job.spec.check_layout)(&meant)?;
    Audit::check_layout(&job.spec, prepared.layout.shape.num_instances)?;
    job.spec.output.prepare(prepared.layout.shape.num_instances)?;
    if job.spec.is_recorded {
        job.record = RecordWriter::open(&job.spec.program, &prepared.layout, &job.inbox);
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
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    Ok(dup2_stdin(&nothing).and(dup2_stderr(&nothing)).and(dup2_stdout(&nothing))?)
}

fn run_attempts(job: &mut JobState, mut prepared: Prepared) -> Result<(), Error> {
    loop {
        for reason in &prepared.not_repeatable {
            job.record.report(Report::not_repeatable(reason));
        }
        let ended = attempt::run(job, prepared).map_err(cannot_start)?;
        let (failure, may_restart) = job.audit.conclude(&mut job.spec, ended);
        if let Some(next) = switch::next_attempt(job, failure.as_ref())? {
            prepared = next;
            continue;
        }
        let Some(failure) = failure else { return check_options_taken(job) };
        let Failure { mut error, at } = failure.clone();
        if let (FailureKind::OutOfMemory, Some(advice)) = (error.kind, &job.memory_advice) {
            error.cause += &format!("; {advice}");
        }
        let pause = match if may_restart { job.restarts.after(at) } else { Err(None) } {
            Ok(pause) => pause,
            Err(why) => {
                error.details.extend(why.map(|why| format!("podrun: no restart: {why}")));
                return Err(error);
            }
        };
        job.recoveries.begin(&job.record, &failure, false);
        let Restarts { made, allowed, .. } = job.restarts;
        let (cause, shown) = (std::mem::take(&mut error.cause), humantime::format_duration(pause));
        error
            .details
            .push(format!("podrun: warning: {cause}; restart {made} of {allowed} in {shown}"));
        job.print(&error.report());
        wait(job, pause)?;
        prepared = prepare_attempt(job, Needs::of_restart(job))?;
        job.attempt.generation += 1;
        job.record.restart(&prepared.layout);
    }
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
