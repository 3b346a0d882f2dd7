//! Finds the instance that ended the job. A pure function of the exits, in their order.
//!
//! The first to exit need not be the root cause: an instance that raises closes its connections
//! before it exits, and its peers may die of that sooner. Their failures are *secondary*.

use std::collections::HashSet;

use bytesize::ByteSize;
use podrun_console::{Error, FailureKind};
use podrun_layout::{Instance, ranges};
use podrun_process::{ExitReason, signals};
use podrun_protocol::{Exit, OomKill};

use super::failure::{Failure, FailurePoint, is_kill_from_outside, stopped_by};

/// How Gloo, NCCL, PyTorch's store and plain sockets say that the other side went away.
const CONNECTION_ERRORS: [&str; 6] = [
    "connection reset",
    "connection closed by",
    "connection was likely closed",
    "broken pipe",
    "remote process exited",
    "ncclremoteerror",
];

/// How Python, Rust and most loggers start the line that states an error.
const ERRORS: [&str; 2] = ["error: ", "exception: "];

const GPU_IS_FULL: [&str; 3] =
    ["cuda out of memory", "cuda error: out of memory", "hip out of memory"];
/// How Python, NumPy, PyTorch, TensorFlow, C++, Rust and C say that an allocation has failed.
const NO_MEMORY: [&str; 6] = [
    "memoryerror",
    "t allocate memory",
    "out of memory",
    "oom when allocating",
    "std::bad_alloc",
    "memory allocation of ",
];
/// Those phrases count in this many last lines of stderr, if no line there states an error.
const LAST_LINES: usize = 3;

fn has_any(line: &str, phrases: &[&str]) -> bool {
    let line = line.to_lowercase();
    phrases.iter().any(|phrase| line.contains(phrase))
}

/// Returns the last line that tells of an error. A retry that is logged earlier does not count.
fn last_error(stderr: &[String]) -> Option<&String> {
    stderr.iter().rfind(|line| has_any(line, &CONNECTION_ERRORS) || has_any(line, &ERRORS))
}

/// An exit, with what is needed to report it.
#[derive(Clone, Debug)]
pub(crate) struct ExitReport {
    pub exit: Exit,
    pub host: String,
    pub last_stdout: Vec<String>,
    pub last_stderr: Vec<String>,
}

pub(crate) struct RootCause {
    pub failure: Failure,
    /// False while there are only secondary failures, whose root cause may be about to exit.
    pub is_final: bool,
}

impl ExitReport {
    pub fn is_failure(&self) -> bool {
        // A pipe into `tee` hides the kill of the program before it.
        let is_hidden = self.exit.oom_kill.is_some();
        self.exit.reason != ExitReason::Code(0) || is_hidden || self.saved_stop().is_some()
    }

    /// Returns the signal for which all instances have stopped, and the step that they saved.
    pub fn saved_stop(&self) -> Option<(i32, u64)> {
        let status = self.exit.status.as_ref()?;
        Some((status.stopped_by?, status.step))
    }

    /// Returns how it ran out of memory, if it did.
    fn lack_of_memory(&self) -> Option<String> {
        let reason = self.exit.reason;
        let was_killed = reason.exit_code() == 137
            || self.last_error().is_some_and(|line| line.contains("killed by signal: Killed"));
        let lines = &self.last_stderr;
        let error = lines.iter().rposition(|line| Some(line) == self.last_error());
        let last_lines = &lines[error.unwrap_or(lines.len().saturating_sub(LAST_LINES))..];
        let says = |phrases| last_lines.iter().any(|line| has_any(line, phrases));
        match self.exit.oom_kill {
            Some(OomKill::AtLimit(limit)) => Some(passed_limit(limit)),
            Some(OomKill::OnHost) if was_killed => {
                Some("ran out of memory, and was killed by the kernel".into())
            }
            _ if says(&GPU_IS_FULL[..]) => Some(format!("ran out of GPU memory, and {reason}")),
            _ if says(&NO_MEMORY[..]) => {
                Some(format!("ran out of memory: an allocation failed, and it {reason}"))
            }
            _ => None,
        }
    }

    fn last_error(&self) -> Option<&String> {
        last_error(&self.last_stderr)
    }

    fn is_secondary(&self) -> bool {
        let chose_to_end =
            matches!(self.exit.reason, ExitReason::Code(_) | ExitReason::Signal(libc::SIGABRT));
        let tells_of_loss = self.last_error().is_some_and(|line| has_any(line, &CONNECTION_ERRORS));
        chose_to_end
            && self.saved_stop().is_none()
            && (self.exit.lost_peer.is_some() || tells_of_loss)
    }

    /// Adds this instance's own error to `reported`, and returns true, if it had written one. Call
    /// it for an instance that we had to stop before the root cause was found.
    pub fn add_as_suspect(&self, reported: &mut Error) -> bool {
        let own_error =
            |line: &&String| self.exit.lost_peer.is_none() && !has_any(line, &CONNECTION_ERRORS);
        let Some(error) = self.last_error().filter(own_error) else {
            return false;
        };
        let instance = self.exit.instance;
        reported.cause +=
            &format!("; instance {instance} was slow to exit, and may have failed first");
        reported.details.push(format!("podrun: the last error of instance {instance}:"));
        reported.details.push(format!("  | {error}"));
        true
    }

    /// Returns this exit as the job's failure, with `more` at the end of the cause.
    pub fn failure(&self, more: &str) -> Failure {
        let Exit { instance, reason, .. } = self.exit;
        if let Some((signal, step)) = self.saved_stop() {
            let cause = format!(
                "an instance got {}, so the job stopped after step {step}, which is saved",
                signals::describe(signal)
            );
            return Error { cause, ..stopped_by(signal) }.into();
        }
        let mut details = Vec::new();
        for (stream, lines) in [("stdout", &self.last_stdout), ("stderr", &self.last_stderr)] {
            if !lines.is_empty() {
                details.push(format!("podrun: the last {stream} of instance {instance}:"));
                details.extend(lines.iter().map(|line| format!("  | {line}")));
            }
        }
        let (kind, what) = match self.lack_of_memory().filter(|_| self.is_failure()) {
            Some(what) => (FailureKind::OutOfMemory, what),
            None => (FailureKind::Other, reason.to_string()),
        };
        let cause = format!("instance {instance} on host {} {what}{more}", self.host);
        // Only the error's type is compared, since its message may have an address or a time in it.
        let error = self.last_error().and_then(|line| line.split(": ").next()).unwrap_or_default();
        let is_from_outside = is_kill_from_outside(kind, reason.exit_code());
        let symptom = (!is_from_outside).then(|| format!("{what} {error}"));
        let at =
            self.exit.status.as_ref().map(|status| FailurePoint { step: status.step, symptom });
        let is_hidden = reason == ExitReason::Code(0) && kind == FailureKind::OutOfMemory;
        let code = if is_hidden { 137 } else { reason.exit_code() };
        Failure { error: Error { code, cause, details, kind }, at }
    }
}

pub(crate) fn passed_limit(bytes: u64) -> String {
    format!("ran out of memory: it passed its limit of {}", ByteSize(bytes))
}

/// Returns `None` if no instance has failed.
pub(crate) fn find(exits: &[ExitReport]) -> Option<RootCause> {
    let mut failures = exits.iter().filter(|report| report.is_failure());
    let first = failures.clone().next()?;
    if let Some(cause) = failures.find(|report| !report.is_secondary()) {
        // All instances raise this alike, so the first to exit may be any of them.
        let mismatch = cause.last_error().and_then(|line| line.split_once("MismatchError: "));
        let more = mismatch.map(|(_, why)| format!(", because {why}")).unwrap_or_default();
        return Some(RootCause { failure: cause.failure(&more), is_final: true });
    }
    Some(match &first.exit.lost_peer {
        Some((peer, message)) => blame_peer(exits, first, *peer, message),
        None => {
            let done = exits.iter().filter(|report| !report.is_failure());
            let mut done: Vec<_> = done.map(|report| report.exit.instance.0).collect();
            done.sort_unstable();
            let more = match done[..] {
                [] => ", on a lost connection".to_owned(),
                _ => format!(
                    ", on a lost connection; {} had exited with code 0, perhaps too early",
                    ranges::named("instance", &done)
                ),
            };
            RootCause { failure: first.failure(&more), is_final: !done.is_empty() }
        }
    })
}

/// Returns a running instance that is likely to have caused `exits`: it has written an error of its
/// own, or the library has seen it leave, or no other is left that could have closed a connection.
pub(crate) fn suspect(
    exits: &[ExitReport],
    num_instances: usize,
    stderr: impl Fn(Instance) -> Vec<String>,
) -> Option<Instance> {
    let dead: HashSet<_> = exits.iter().map(|report| report.exit.instance).collect();
    let running: Vec<_> =
        (0..num_instances).map(Instance).filter(|one| !dead.contains(one)).collect();
    let has_raised = |&one: &Instance| {
        last_error(&stderr(one)).is_some_and(|line| !has_any(line, &CONNECTION_ERRORS))
    };
    let mut lost = exits.iter().filter_map(|report| Some(report.exit.lost_peer.as_ref()?.0));
    let raised = running.iter().copied().find(has_raised);
    let last = (running.len() == 1 && !dead.is_empty()).then(|| running[0]);
    raised.or_else(|| lost.find(|peer| !dead.contains(peer))).or(last)
}

/// The library has told us which `peer` the `waiter` lost. If that peer exited with 0, the job
/// takes the waiter's exit code.
fn blame_peer(
    exits: &[ExitReport],
    waiter: &ExitReport,
    peer: Instance,
    message: &str,
) -> RootCause {
    let culprit = exits.iter().find(|report| report.exit.instance == peer);
    let failure = match culprit {
        // The culprit has lost a peer too, as when the network between them is dead.
        Some(culprit) if culprit.is_failure() && culprit.exit.lost_peer.is_some() => {
            waiter.failure(&format!(", because {message}"))
        }
        Some(culprit) if culprit.is_failure() => culprit.failure(""),
        Some(culprit) => {
            let mut failure = culprit.failure(&format!(" too early: {message}"));
            failure.error.code = waiter.exit.reason.exit_code().max(1);
            failure
        }
        None => waiter.failure(&format!(", because {message}")),
    };
    RootCause { failure, is_final: culprit.is_some() }
}
