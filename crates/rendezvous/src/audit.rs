//! What `--audit` tells the launcher.

use podrun_layout::Instance;
use serde::{Deserialize, Serialize};

/// News of a program that computes micro-batches twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum AuditReport {
    /// A training step has taken the option.
    Begun,
    /// Results differ, and no one device is to blame. The text says why.
    Unexplained(String),
    /// One instance's results differ from those on which all others agree.
    Faulty {
        /// That instance.
        instance: Instance,
        /// Where it computed them, by place among the GPUs that it sees. Empty for its cores.
        gpus: Vec<usize>,
        /// Whether the repeated step was wrong too.
        is_lasting: bool,
        /// What has happened, in words that follow the device's name.
        what: String,
    },
}
