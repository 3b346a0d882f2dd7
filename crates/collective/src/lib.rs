//! Collectives and exact gradient sums for the instances of a job.
//!
//! `tree` and [`Schedule`] say which additions happen, in which order, and `kernel` does them.
//! `shm` moves bytes inside a host, and `transport` between hosts. [`Group`] (collectives) and
//! `reducer` (gradient steps) put them together, and call `inter_host` if a group spans hosts.
//! `messages` go from one instance to another, beside the collectives.

mod backoff;
mod buffer;
mod call;
mod element;
mod error;
mod external;
mod group;
mod hooks;
mod inter_host;
mod kernel;
mod messages;
mod micro_batch;
mod reducer;
mod regrouping;
mod schedule;
mod shm;
mod span;
mod sum_plan;
mod transport;
mod tree;

pub use call::describe_call;
pub use element::{Element, Float, Op};
pub use error::{Error, Result, stopped};
pub use external::{Bootstrap, free_port, join_external};
pub use group::{
    Group, allows_threads, alone, counters, has_failed, has_left, join, local_instances,
    program_number, report, subset, traffic,
};
pub use half::{bf16, f16};
pub use hooks::{Hooks, set_hooks};
pub use kernel::instruction_set;
pub use messages::{Messenger, Transfer};
pub use micro_batch::{check_outside_micro_batch, set_in_micro_batch};
pub use reducer::{GradientReducer, Step, Sums, divide, gradient_sums};
pub use regrouping::{join_as_replacement, leave, regroup};
pub use schedule::{Accumulation, Addition, MAX_MICRO_BATCHES, Part, Schedule};
pub use shm::SharedBuffer;

#[doc(hidden)]
pub mod for_benchmarks {
    pub use podrun_rendezvous::InstructionSet;

    pub use crate::kernel::{Task, Term, Values};
    pub use crate::tree::leaf_merges;
}
