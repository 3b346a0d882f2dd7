//! The launcher: the process that the user starts. It runs one job, shows its output, and ends it
//! with one cause and no process left.
//!
//! It starts no instance itself. An *agent* on each host does that, at the launcher's commands.
//!
//! | module | job |
//! |---|---|
//! | `job` | the main loop, restarts and the run record; start reading at [`launch`] |
//! | `setup` | asks the hosts what they have, plans, claims devices and finds addresses |
//! | `supervision` | decides when the job ends, why, and whether it has stalled |
//! | `agents`, `engine` | the agents of one attempt, and the ways to start them |
//! | `resize` | takes the requests for another layout, and checks that while the job runs |
//! | `profile` | takes the requests for a trace |
//! | `output` | merges the instances' output |
//! | `inbox` | the one queue of all that the launcher waits for |

mod agents;
pub mod doctor;
mod dry_run;
mod engine;
mod heartbeat;
mod host_names;
mod hosts;
mod inbox;
pub mod inspect;
mod job;
mod output;
pub mod profile;
pub mod resize;
mod setup;
mod spec;
mod supervision;

pub use dry_run::{DryRun, assumed_layout, dry_run};
pub use engine::kubernetes::KUBERNETES_ENGINE;
pub use hosts::{HostChoice, HostSettings, Hosts, MPI_ENGINE, engine_names};
pub use job::{NO_RESUME, Progress, close_streams, launch};
pub use output::options::{OutputOptions, Tags};
pub use output::stdin::read_stdin;
pub use output::terminal::answer_ctrl_c;
pub use spec::{DeviceAccess, JobSpec, Limits, Resources};
pub use supervision::failure::{reword_as_eviction, stopped_by};
pub use supervision::status::{InstanceView, JobView};
