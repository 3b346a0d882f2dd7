//! Why an attempt has failed.

use podrun_console::{Error, FailureKind};
use podrun_process::{ExitReason, signals};

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub error: Error,
    /// `None` if the program does not use podrun's library, or is not to blame.
    pub at: Option<FailurePoint>,
}

/// What tells whether a restart has failed as the attempt before it did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FailurePoint {
    /// The last step before the failure.
    pub step: u64,
    /// How it failed. `None` for a kill from outside, which says nothing of the next attempt.
    pub symptom: Option<String>,
}

impl Failure {
    /// Whether a signal from outside killed an instance, which says nothing of the program.
    pub fn is_from_outside(&self) -> bool {
        is_kill_from_outside(self.error.kind, self.error.code)
    }
}

pub(crate) fn is_kill_from_outside(kind: FailureKind, code: u8) -> bool {
    let signals = [libc::SIGKILL, libc::SIGTERM, libc::SIGHUP, libc::SIGINT];
    kind == FailureKind::Other
        && signals.iter().any(|&one| ExitReason::Signal(one).exit_code() == code)
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, at: None }
    }
}

/// Returns the error of a job that this signal has ended.
pub fn stopped_by(signal: i32) -> Error {
    let cause = format!("the job was stopped by {}", signals::describe(signal));
    let code = ExitReason::Signal(signal).exit_code();
    Error { kind: FailureKind::Stopped, ..Error::with_code(code, cause) }
}

/// Turns a stop by SIGTERM into a failure with `cause`, where the signal came from an eviction.
pub fn reword_as_eviction(error: &mut Error, cause: &str) {
    error.cause = error.cause.replacen(&stopped_by(libc::SIGTERM).cause, cause, 1);
    error.kind = FailureKind::Other;
}

pub(crate) fn out_of_time() -> Error {
    Error {
        kind: FailureKind::TimeLimit,
        ..Error::with_code(124, "the job reached its time limit")
    }
}
