//! Starts one job, relays its output, and ends it with one cause and no process left.
//!
//! The *launcher* is the process that the user started. It starts an *agent* for each host, which
//! starts the instances. Both adopt orphans, and each kills all below it if the other dies. On
//! another host, a *keeper* takes the launcher's place in that.

mod agent;
mod agents;
mod allocation;
mod attempt;
pub mod doctor;
mod engine;
mod facts;
mod heartbeat;
mod hosts;
mod inbox;
mod input;
pub mod inspection;
mod job;
mod journal;
mod keeper;
mod link;
mod monitor;
mod orphans;
mod outcome;
mod output;
mod own_socket;
mod plan;
mod program;
mod protocol;
pub mod provision;
mod readiness;
mod restarts;
mod roles;
mod sample;
mod series;
mod setup;
mod signals;
pub mod speech;
mod stall;
mod status;
mod supervisor;
mod terminal;
mod tool;
mod verdict;
mod wording;

pub use engine::ssh::{answer_over_ssh, ask_over_ssh};
pub use hosts::{Engine, HostChoice, Hosts, MpiOptions, Transport, has_open_mpi, is_here};
pub use job::{Launch, Limits, launch};
pub use outcome::{Kind, Outcome, refusal};
pub use output::{OutputOptions, Tags};
pub use plan::{Plan, plan};
pub use program::Program;
pub use roles::{ourselves, serve};
pub use series::{Series, next_in_series};
pub use setup::Demand;
pub use setup::seating::{Access, Reservation, ReservedHost};
pub use status::{InstanceView, View};
