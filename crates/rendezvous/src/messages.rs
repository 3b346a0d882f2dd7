//! The rendezvous messages.

use std::ops::Range;

use podrun_layout::Instance;
use serde::{Deserialize, Serialize};

use crate::audit::AuditReport;
use crate::regrouping::{Seat, Wish};

/// The version of these messages and of the layout of shared memory. A program may be built against
/// another podrun than its launcher, so [`Preamble`] and a [`Reply`]'s error never change.
pub(crate) const VERSION: u32 = 9;

/// What every request starts with.
#[derive(Serialize, Deserialize)]
pub(crate) struct Preamble {
    pub key: u128,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ClientRequest {
    /// Answered with the status table.
    Join(Instance),
    /// Answered with the same new segment for the first `holders` who ask for it.
    Segment { run: u64, id: u64, bytes: usize, holders: usize },
    /// Answered with a file that holds the job's [`Network`](crate::Network).
    Network { run: u64 },
    /// Answered with the socket on which this instance gets other hosts' connections.
    AcceptQueue { run: u64, owner: Instance },
    /// Answered with the status table of a new group, once the launcher has formed one.
    Regroup(Instance, Wish),
    /// Not answered.
    Report(Report),
}

/// What a program adds to its job's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Named values after a step, and whether podrun reports them by itself.
    Metrics(u64, Vec<(String, f64)>, bool),
    /// The name and version of something that it runs on.
    Software(String, String),
    /// Why another run may give other bits.
    NotRepeatable(String),
    /// A checkpoint is complete. The launcher keeps this for a restart, and does not record it.
    Saved {
        /// The hash of the checkpoints' directory.
        directory: u64,
        /// The step after which it was saved.
        step: u64,
    },
    /// Another framework's checkpoint is complete. The launcher keeps this for a restart.
    SavedByFramework {
        /// How many trainings the program had begun before this one.
        training: u64,
        /// The checkpoint's file or folder.
        path: String,
    },
    /// An adapter has made a framework exact.
    Exact,
    /// Why the job has failed, even if all its instances exit with 0.
    Failure(String),
    /// A model is sharded as the launcher has asked.
    Sharded,
    /// What to tell the user if an instance runs out of memory.
    MemoryAdvice(String),
    /// Whether the instances would now ask for a new group after a death.
    CanRegroup(bool),
    /// The first step is complete, since the start or since a death.
    FirstStep(u64),
    /// The survivors of a death have ended: the step that they saved, or why there is none.
    LastSave(Result<u64, String>),
    /// Why the survivors of a death stop training without the others. They save next.
    Obstacle(String),
    /// An instance waits for a new group. Only the server makes this report.
    Wish(Instance, Wish),
    /// What `--audit` has found.
    Audit(AuditReport),
    /// The program saves when it is stopped, but a new start would not go on from there.
    CannotResume,
    /// The path of the newest whole checkpoint of podrun's.
    Checkpoint(String),
    /// A checksum of samples of the weights after this step.
    Weights(u64, u32),
}

impl Report {
    const MAX_CHARS: usize = 1000;

    /// Cuts `reason` to a length that fits into a message.
    pub fn not_repeatable(reason: &str) -> Self {
        Self::NotRepeatable(Self::cut(reason))
    }

    /// Cuts `text` to a length that fits into a message.
    pub fn cut(text: &str) -> String {
        text.chars().take(Self::MAX_CHARS).collect()
    }

    /// Cuts `cause` to a length that fits into a message.
    pub fn failure(cause: &str) -> Self {
        Self::Failure(Self::cut(cause))
    }
}

pub(crate) type Reply = Result<Welcome, String>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    /// A script may run several programs in turn. Each instance's nth joins the others' nth.
    pub run: u64,
    pub is_crowded: bool,
    /// The instances on this host.
    pub instances: Range<usize>,
    pub has_network: bool,
    /// The instance that serves the rendezvous, where no agent does.
    pub server: Option<Instance>,
    /// The instance's place in a new group.
    pub seat: Option<Seat>,
}
