//! How a job has ended.

use podrun_console::{Error, FailureKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobResult {
    pub result: Result<(), Error>,
    /// The id of the run record. A job that could not start has none.
    pub record: Option<String>,
}

impl JobResult {
    /// Returns the exit code, and the cause if there is one.
    pub fn code_and_cause(&self) -> (u8, Option<&str>) {
        let error = self.result.as_ref().err();
        let cause = error.map(|error| &*error.cause).filter(|cause| !cause.is_empty());
        (error.map_or(0, |error| error.code), cause)
    }

    /// Returns the word that a run record has for it.
    pub fn word(&self) -> &'static str {
        self.result.as_ref().err().map_or("ok", |error| match error.kind {
            FailureKind::Other => "failed",
            FailureKind::OutOfMemory => "out of memory",
            FailureKind::Stalled => "stalled",
            FailureKind::TimeLimit => "time limit",
            FailureKind::Stopped => "stopped",
        })
    }
}

/// The result of a job that could not start.
impl From<Error> for JobResult {
    fn from(error: Error) -> Self {
        Self { result: Err(error), record: None }
    }
}
