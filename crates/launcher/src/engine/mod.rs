//! The ways to start an agent on a host. To add one, write its file and add it to [`ENGINES`].
//!
//! Whether the instances are MPI ranks is a separate matter: the agents run `mpirun` themselves.

mod callback;
pub(crate) mod interface;
pub(crate) mod local;
mod slurm;
mod slurm_allocation;
mod slurm_job;
mod ssh;

use self::interface::Engine;

pub(crate) type NewEngine = fn() -> Box<dyn Engine>;

/// Without `--engine`, the last one that [suits](Engine::is_default) the job is used.
pub(crate) const ENGINES: &[NewEngine] =
    &[new::<local::Local>, new::<ssh::Ssh>, new::<slurm::Slurm>];

fn new<E: Engine + Default + 'static>() -> Box<dyn Engine> {
    Box::new(E::default())
}
