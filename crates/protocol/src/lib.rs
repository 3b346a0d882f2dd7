//! What podrun's own processes send each other: above all, the launcher and its agents.
//!
//! Both ends run the same build, so all of this may change with any release. What an agent tells
//! its instances is in `podrun-rendezvous`, since a program may be built against another release.
#![expect(missing_docs, reason = "most fields' names say what they hold")]

pub mod facts;
pub mod handshake;
mod job_result;
mod link;
mod messages;
pub mod pods;
mod profile;
mod program;
mod sample;

pub use job_result::JobResult;
pub use link::Link;
pub use messages::*;
pub use podrun_rendezvous::TraceEvent;
pub use profile::{InstanceTrace, ProfileCommand, ProfileEvent};
pub use program::{MpiOptions, Program};
pub use sample::{ProcessState, Sample, Stack};
