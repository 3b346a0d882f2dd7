//! Decides when a job ends, and why.
//!
//! `supervisor`, `root_cause`, `recovery`, `stall` and `restarts` are pure: events and times go in, and decisions
//! come out. `monitor` collects the samples for `stall` and `status`.

pub(crate) mod failure;
pub(crate) mod monitor;
pub(crate) mod pace;
pub(crate) mod recovery;
pub(crate) mod restarts;
pub(crate) mod root_cause;
pub(crate) mod stall;
pub(crate) mod status;
pub(crate) mod supervisor;
