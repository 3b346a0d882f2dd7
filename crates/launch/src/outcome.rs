//! How a job ended, ready to be shown.

use serde::{Deserialize, Serialize};

const BAD_INPUT: u8 = 2;

/// The exit code and the report of a job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// What podrun exits with.
    pub code: u8,
    /// Lines that go before the cause.
    pub details: Vec<String>,
    /// The one cause, in one line. `None` after success, and after a closed pipe.
    pub cause: Option<String>,
    /// What kind of failure it is.
    pub kind: Kind,
    /// The last step before the failure, where that is known, and the way in which it failed. A kill
    /// from outside has no way, since it says nothing of the next start.
    pub failed_at: Option<(u64, Option<String>)>,
    /// The name of the job's record.
    pub record: Option<String>,
}

/// The failures that a script may want to tell apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Kind {
    #[default]
    Other,
    OutOfMemory,
    Stalled,
    TimeLimit,
    Stopped,
}

/// The outcome of bad input.
pub fn refusal(why: impl ToString) -> Outcome {
    Outcome::failure(BAD_INPUT, why)
}

impl Outcome {
    /// A failure with no details.
    pub fn failure(code: u8, cause: impl ToString) -> Self {
        Self { code, cause: Some(cause.to_string()), ..Self::default() }
    }

    /// Whether it has the exit code of a [`refusal`].
    pub fn is_refusal(&self) -> bool {
        self.code == BAD_INPUT
    }

    /// The lines for stderr, with the cause last.
    pub fn report(&self) -> String {
        let cause = self.cause.as_ref().map(|cause| format!("podrun: error: {cause}"));
        self.details.iter().chain(&cause).map(|line| format!("{line}\n")).collect()
    }

    /// The word for it in a run record.
    pub fn result(&self) -> &'static str {
        match self.kind {
            Kind::Other if self.code == 0 => "ok",
            Kind::Other => "failed",
            Kind::OutOfMemory => "out of memory",
            Kind::Stalled => "stalled",
            Kind::TimeLimit => "time limit",
            Kind::Stopped => "stopped",
        }
    }
}
