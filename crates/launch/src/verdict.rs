//! Decides which instance ended the job. A pure function of the exits, in their order.
//!
//! The first to exit need not be the cause: an instance that raises closes its connections before
//! it exits, and its peers may die of that sooner. Such a death is an *echo*.

use std::collections::HashSet;

use bytesize::ByteSize;
use podrun_layout::{Instance, ranges};

use crate::protocol::{Exit, MemoryKill, Status};
use crate::{Kind, Outcome, signals};

/// How Gloo, NCCL, PyTorch's store and plain sockets say that the other side went away.
const ECHOES: [&str; 6] = [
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
/// How far from the end of stderr those count, if no line there states an error.
const LAST_WORDS: usize = 3;

fn has_any(line: &str, phrases: &[&str]) -> bool {
    let line = line.to_lowercase();
    phrases.iter().any(|phrase| line.contains(phrase))
}

/// The last line of stderr that tells of an error. A retry that is logged earlier does not count.
fn last_error(stderr: &[String]) -> Option<&String> {
    stderr.iter().rfind(|line| has_any(line, &ECHOES) || has_any(line, &ERRORS))
}

/// An exit, with what is needed to report it.
#[derive(Clone, Debug)]
pub(crate) struct Death {
    pub exit: Exit,
    pub host: String,
    pub last_stdout: Vec<String>,
    pub last_stderr: Vec<String>,
}

pub(crate) struct Verdict {
    pub outcome: Outcome,
    /// False while there are only echoes, and their cause may be about to exit.
    pub is_final: bool,
}

impl Death {
    pub fn is_failure(&self) -> bool {
        // A pipe into `tee` hides the kill of the program before it.
        let is_hidden = self.exit.memory_kill.is_some();
        self.exit.status != Status::Code(0) || is_hidden || self.saved_stop().is_some()
    }

    /// The signal for which all instances have stopped, and the step that they saved.
    pub fn saved_stop(&self) -> Option<(i32, u64)> {
        let standing = self.exit.standing.as_ref()?;
        Some((standing.stopped_by?, standing.step))
    }

    /// How it ran out of memory, if it did.
    fn lack_of_memory(&self) -> Option<String> {
        let was_killed = self.exit.status.exit_code() == 137
            || self.last_error().is_some_and(|line| line.contains("killed by signal: Killed"));
        let lines = &self.last_stderr;
        let error = lines.iter().rposition(|line| Some(line) == self.last_error());
        let last_words = &lines[error.unwrap_or(lines.len().saturating_sub(LAST_WORDS))..];
        let says = |phrases| last_words.iter().any(|line| has_any(line, phrases));
        match self.exit.memory_kill {
            Some(MemoryKill::AtLimit(limit)) => Some(passed_limit(limit)),
            Some(MemoryKill::Nearby) if was_killed => {
                Some("ran out of memory, and was killed by the kernel".into())
            }
            _ if says(&GPU_IS_FULL[..]) => {
                Some(format!("ran out of GPU memory, and {}", describe(self.exit.status)))
            }
            _ if says(&NO_MEMORY[..]) => Some(format!(
                "ran out of memory: an allocation failed, and it {}",
                describe(self.exit.status)
            )),
            _ => None,
        }
    }

    fn last_error(&self) -> Option<&String> {
        last_error(&self.last_stderr)
    }

    fn is_echo(&self) -> bool {
        let chose_to_end =
            matches!(self.exit.status, Status::Code(_) | Status::Signal(libc::SIGABRT));
        let tells_of_loss = self.last_error().is_some_and(|line| has_any(line, &ECHOES));
        chose_to_end
            && self.saved_stop().is_none()
            && (self.exit.lost_peer.is_some() || tells_of_loss)
    }

    /// For one that we had to stop while the verdict was open: if it had written an error of its
    /// own, adds that to `outcome`, and returns true.
    pub fn add_as_suspect(&self, outcome: &mut Outcome) -> bool {
        let own_error = |line: &&String| self.exit.lost_peer.is_none() && !has_any(line, &ECHOES);
        let (Some(error), Some(cause)) = (self.last_error().filter(own_error), &mut outcome.cause)
        else {
            return false;
        };
        let instance = self.exit.instance;
        *cause += &format!("; instance {instance} was slow to exit, and may have failed first");
        outcome.details.push(format!("podrun: the last error of instance {instance}:"));
        outcome.details.push(format!("  | {error}"));
        true
    }

    /// Reports this death, with `more` at the end of the cause.
    pub fn outcome(&self, more: &str) -> Outcome {
        let Exit { instance, status, .. } = self.exit;
        if let Some((signal, step)) = self.saved_stop() {
            let cause = format!(
                "an instance got {}, so the job stopped after step {step}, which is saved",
                signals::describe(signal)
            );
            let code = Status::Signal(signal).exit_code();
            return Outcome { kind: Kind::Stopped, ..Outcome::failure(code, cause) };
        }
        let mut details = Vec::new();
        for (stream, lines) in [("stdout", &self.last_stdout), ("stderr", &self.last_stderr)] {
            if !lines.is_empty() {
                details.push(format!("podrun: the last {stream} of instance {instance}:"));
                details.extend(lines.iter().map(|line| format!("  | {line}")));
            }
        }
        let (kind, what) = match self.lack_of_memory().filter(|_| self.is_failure()) {
            Some(what) => (Kind::OutOfMemory, what),
            None => (Kind::Other, describe(status)),
        };
        let cause = Some(format!("instance {instance} on host {} {what}{more}", self.host));
        // The error's type, since its message may have an address or a time in it.
        let error = self.last_error().and_then(|line| line.split(": ").next()).unwrap_or_default();
        let is_from_outside = kind == Kind::Other
            && [libc::SIGKILL, libc::SIGTERM, libc::SIGHUP, libc::SIGINT]
                .iter()
                .any(|&signal| Status::Signal(signal).exit_code() == status.exit_code());
        let way = (!is_from_outside).then(|| format!("{what} {error}"));
        let failed_at = self.exit.standing.as_ref().map(|one| (one.step, way));
        let code = if status == Status::Code(0) && kind == Kind::OutOfMemory {
            137
        } else {
            status.exit_code()
        };
        Outcome { code, details, cause, kind, failed_at, record: None }
    }
}

pub(crate) fn passed_limit(bytes: u64) -> String {
    format!("ran out of memory: it passed its limit of {}", ByteSize(bytes))
}

/// `exited with code 3`, or `was killed by SIGKILL`.
pub(crate) fn describe(status: Status) -> String {
    match status {
        Status::Code(code @ (134 | 137 | 139)) => {
            let signal = signals::describe(i32::from(code) - 128);
            format!("exited with code {code}, which is how a shell reports {signal}")
        }
        Status::Code(code) => format!("exited with code {code}"),
        Status::Signal(signal) => format!("was killed by {}", signals::describe(signal)),
    }
}

/// `None` if no instance has failed.
pub(crate) fn judge(deaths: &[Death]) -> Option<Verdict> {
    let mut failures = deaths.iter().filter(|death| death.is_failure());
    let first = failures.clone().next()?;
    if let Some(cause) = failures.find(|death| !death.is_echo()) {
        return Some(Verdict { outcome: cause.outcome(""), is_final: true });
    }
    Some(match &first.exit.lost_peer {
        Some((peer, message)) => blame_peer(deaths, first, *peer, message),
        None => {
            let done = deaths.iter().filter(|death| !death.is_failure());
            let mut done: Vec<_> = done.map(|death| death.exit.instance.0).collect();
            done.sort_unstable();
            let more = match done[..] {
                [] => ", on a lost connection".to_owned(),
                _ => format!(
                    ", on a lost connection; {} had exited with code 0, perhaps too early",
                    ranges::named("instance", &done)
                ),
            };
            Verdict { outcome: first.outcome(&more), is_final: !done.is_empty() }
        }
    })
}

/// An instance that still runs and is likely to have caused `deaths`: it has written an error of its
/// own, or the library has seen it leave, or no other is left that could have closed a connection.
pub(crate) fn suspect(
    deaths: &[Death],
    num_instances: usize,
    stderr: impl Fn(Instance) -> Vec<String>,
) -> Option<Instance> {
    let dead: HashSet<_> = deaths.iter().map(|death| death.exit.instance).collect();
    let running: Vec<_> =
        (0..num_instances).map(Instance).filter(|one| !dead.contains(one)).collect();
    let has_raised =
        |&one: &Instance| last_error(&stderr(one)).is_some_and(|line| !has_any(line, &ECHOES));
    let mut lost = deaths.iter().filter_map(|death| Some(death.exit.lost_peer.as_ref()?.0));
    let raised = running.iter().copied().find(has_raised);
    let last = (running.len() == 1 && !dead.is_empty()).then(|| running[0]);
    raised.or_else(|| lost.find(|peer| !dead.contains(peer))).or(last)
}

/// The library knows whom `waiter` lost. If that one exited with 0, the job takes `waiter`'s code.
fn blame_peer(deaths: &[Death], waiter: &Death, peer: Instance, message: &str) -> Verdict {
    let culprit = deaths.iter().find(|death| death.exit.instance == peer);
    let outcome = match culprit {
        // It has lost a peer too, as when the link between them is dead.
        Some(culprit) if culprit.is_failure() && culprit.exit.lost_peer.is_some() => {
            waiter.outcome(&format!(", because {message}"))
        }
        Some(culprit) if culprit.is_failure() => culprit.outcome(""),
        Some(culprit) => Outcome {
            code: waiter.exit.status.exit_code(),
            ..culprit.outcome(&format!(" too early: {message}"))
        },
        None => waiter.outcome(&format!(", because {message}")),
    };
    Verdict { outcome, is_final: culprit.is_some() }
}
