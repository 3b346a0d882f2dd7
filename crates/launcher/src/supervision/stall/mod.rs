//! Decides whether a job has stalled. Pure: samples and time go in, and findings come out.
//!
//! While an instance waits in one of our collectives, only new collectives count as progress.
//! Otherwise I/O, page faults and changing stacks count too. CPU time counts only inside a
//! compiler, since a hung NCCL spins.

pub(crate) mod report;
#[cfg(test)]
mod tests;

use std::time::Duration;

use podrun_console::{Error, FailureKind};
use podrun_layout::{Instance, ranges};
use podrun_protocol::{Sample, Stack};
use podrun_rendezvous::InstanceStatus;

use self::report::StallReport;
use super::failure::{Failure, FailurePoint};

/// A loop may show the same stack a few times in a row, but hardly this often.
const SAMPLES_PER_LIMIT: u32 = 12;
const PERIODS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(5));
const PERIOD_AFTER_AN_EXIT: Duration = Duration::from_millis(500);
/// An idle process has a few page faults too.
const BUSY_PAGE_FAULTS: u64 = 256;
/// Background threads do some I/O in a hung job too: PyTorch's store is polled all the time.
const BUSY_BYTES_PER_SEC: f64 = 256e3;
/// Files that are on the stack while code is compiled, and not while it runs.
const COMPILERS: [&str; 7] = [
    "jax/_src/compiler.py",
    "jax/_src/interpreters/mlir.py",
    "jax/_src/interpreters/partial_eval.py",
    "tensorflow/python/framework/func_graph.py",
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "triton/compiler/",
];
/// A compiler that uses less than one part in this many of a core is waiting for something.
const COMPILING_ONE_IN: u32 = 50;
/// PyTorch's start-up waits for all instances, and does not notice one that has exited.
const START_UP: &str = " in init_process_group";
/// An instance that was about to return from that call has done so after this long.
const START_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) enum Finding {
    /// Lines for the user. The job goes on.
    Message(Vec<String>),
    Failed(Failure),
}

#[derive(Default)]
pub(crate) struct StallDetector {
    warning: Option<Duration>,
    timeout: Option<Duration>,
    last: Vec<Sample>,
    /// The time since the last sample.
    unobserved: Duration,
    without_progress: Duration,
    /// Whether the last sample's counters showed no progress, so that stacks are worth reading.
    is_quiet: bool,
    has_warned: bool,
    exited: Vec<usize>,
    abandoned_for: Option<Duration>,
}

impl StallDetector {
    pub fn new(warning: Option<Duration>, timeout: Option<Duration>) -> Self {
        Self { warning, timeout, ..Self::default() }
    }

    /// Returns the time from one sample to the next.
    pub fn period(&self) -> Duration {
        let limits = self.warning.into_iter().chain(self.timeout);
        let after_an_exit = (!self.exited.is_empty()).then_some(PERIOD_AFTER_AN_EXIT);
        let periods = limits.map(|limit| limit / SAMPLES_PER_LIMIT).chain(after_an_exit);
        periods.fold(PERIODS.1, Duration::min).max(PERIODS.0)
    }

    pub fn without_progress(&self) -> Duration {
        self.without_progress
    }

    pub fn wants_stacks(&self) -> bool {
        self.is_quiet || !self.exited.is_empty()
    }

    /// Time is counted in periods, so that a suspension of the whole job does not count.
    pub fn pass(&mut self, time: Duration) {
        self.unobserved += time;
    }

    pub fn note_exit(&mut self, instance: Instance) {
        self.exited.insert(self.exited.partition_point(|&other| other < instance.0), instance.0);
    }

    /// Call it when no sample comes, because the agent's sampler hangs with an instance.
    pub fn observe_nothing(&mut self) -> Option<Finding> {
        self.observe(self.last.clone())
    }

    pub fn observe(&mut self, samples: Vec<Sample>) -> Option<Finding> {
        let (before, elapsed) =
            (std::mem::replace(&mut self.last, samples), std::mem::take(&mut self.unobserved));
        let is_awaited = self.last.iter().any(|sample| report::wait(sample).is_some());
        let pairs = || before.iter().zip(&self.last);
        let calls = |sample: &Sample| sample.status.as_ref().map(|status| status.calls);
        self.is_quiet = before.len() == self.last.len()
            && pairs().all(|(old, new)| {
                calls(old) == calls(new) && (is_awaited || !is_busy(old, new, elapsed))
            });
        if let Some(error) = self.abandoned(elapsed) {
            return Some(Finding::Failed(error.into()));
        }
        let pairs = || before.iter().zip(&self.last);
        let is_compiling = pairs().any(|(old, new)| is_compiling(old, new, elapsed));
        let is_debugged = self.last.iter().any(is_at_prompt);
        if !self.is_quiet || is_compiling || is_debugged || (!is_awaited && pairs().any(has_moved))
        {
            self.without_progress = Duration::ZERO;
            let had_warned = std::mem::take(&mut self.has_warned);
            return had_warned
                .then(|| Finding::Message(vec!["podrun: the job is moving again".into()]));
        }
        self.without_progress += elapsed;
        let is_past = |limit: &Duration| self.without_progress >= *limit;
        let report = || StallReport::new(&before, &self.last, elapsed, &self.exited);
        let opening = |limit| format!("no progress for {}", humantime::format_duration(limit));
        if let Some(timeout) = self.timeout.filter(is_past) {
            let StallReport { summary, details } = report();
            // That the instances then move to their end is no news.
            self.has_warned = false;
            let step = self.last.iter().filter_map(|one| Some(one.status.as_ref()?.step)).min();
            let cause = format!("{}: {summary}", opening(timeout));
            let error = Error { code: 124, cause, details, kind: FailureKind::Stalled };
            let at = step.map(|step| FailurePoint { step, symptom: Some("a stall".into()) });
            return Some(Finding::Failed(Failure { error, at }));
        }
        let warning = self.warning.filter(|limit| is_past(limit) && !self.has_warned)?;
        let StallReport { summary, mut details } = report();
        details.insert(0, format!("podrun: warning: {}: {summary}", opening(warning)));
        self.has_warned = true;
        Some(Finding::Message(details))
    }

    /// Returns an error if all running instances wait at start-up for one that has exited.
    fn abandoned(&mut self, elapsed: Duration) -> Option<Error> {
        let caller = |sample: &Sample| {
            if report::wait(sample).is_some_and(|(call, _)| call == InstanceStatus::MPI_START) {
                return Some(format!(" in {}", InstanceStatus::MPI_START));
            }
            let frames = &sample.stacks.as_ref()?.first()?.frames;
            let call = frames.iter().position(|frame| frame.ends_with(START_UP))?;
            let place = frames[..call].iter().rfind(|frame| !frame.starts_with("torch/"))?;
            Some(format!("{START_UP}, at {place}"))
        };
        let callers: Option<Vec<_>> = self.last.iter().map(caller).collect();
        let caller = callers.and_then(|mut all| all.pop()).filter(|_| !self.exited.is_empty());
        let waited = self.abandoned_for.map_or(Duration::ZERO, |so_far| so_far + elapsed);
        self.abandoned_for = caller.as_ref().map(|_| waited);
        let caller = caller.filter(|_| waited >= START_UP_TIMEOUT)?;
        let waiters: Vec<_> = self.last.iter().map(|sample| sample.instance.0).collect();
        let [gone, left] = [&self.exited, &waiters].map(|all| ranges::named("instance", all));
        let cause = format!("{gone} exited with code 0 too early: {left} waited for it{caller}");
        Some(Error::new(cause))
    }
}

fn is_busy(old: &Sample, new: &Sample, time: Duration) -> bool {
    let bulk = BUSY_BYTES_PER_SEC * time.as_secs_f64();
    new.main_io_bytes > old.main_io_bytes
        || new.io_bytes.saturating_sub(old.io_bytes) as f64 > bulk
        || new.page_faults.abs_diff(old.page_faults) >= BUSY_PAGE_FAULTS
}

fn is_compiling(old: &Sample, new: &Sample, time: Duration) -> bool {
    let mut frames = new.stacks.iter().flatten().flat_map(|stack| &stack.frames);
    frames.any(|frame| COMPILERS.iter().any(|file| frame.starts_with(file)))
        && new.cpu.abs_diff(old.cpu) >= time / COMPILING_ONE_IN
}

/// Whether it is in `pdb`, or in a debugger that builds on that.
fn is_at_prompt(sample: &Sample) -> bool {
    let mut frames = sample.stacks.iter().flatten().flat_map(|stack| &stack.frames);
    frames.any(|frame| frame.contains("/pdb.py:") && frame.ends_with("interaction"))
}

/// A helper that idles, such as a loader's worker or a progress bar's thread, wakes now and then.
fn telling(stacks: &[Stack]) -> impl Iterator<Item = &Stack> {
    let is_idle = |stack: &Stack| stack.frames.last().is_some_and(|it| Stack::is_for_waiting(it));
    stacks.iter().take(1).chain(stacks.iter().skip(1).filter(move |stack| !is_idle(stack)))
}

fn has_moved((old, new): (&Sample, &Sample)) -> bool {
    match (&old.stacks, &new.stacks) {
        // Without stacks to compare, any thread's I/O counts.
        (_, Some(none)) if none.is_empty() => old.io_bytes != new.io_bytes,
        (Some(old), Some(new)) => !telling(old).eq(telling(new)),
        _ => false,
    }
}
