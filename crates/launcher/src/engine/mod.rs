//! The ways to start an agent on a host. To add one, write its file and add it to [`ENGINES`].
//!
//! Whether the instances are MPI ranks is a separate matter: the agents run `mpirun` themselves.

mod callback;
pub(crate) mod interface;
pub(crate) mod kubernetes;
pub(crate) mod local;
mod slurm;
mod slurm_allocation;
mod slurm_job;
mod ssh;

use self::interface::Engine;

pub(crate) type NewEngine = fn() -> Box<dyn Engine>;

/// Without `--engine`, the last one that [suits](Engine::is_default) the job is used.
pub(crate) const ENGINES: &[NewEngine] =
    &[new::<local::Local>, new::<ssh::Ssh>, new::<slurm::Slurm>, new::<kubernetes::Kubernetes>];

fn new<E: Engine + Default + 'static>() -> Box<dyn Engine> {
    Box::new(E::default())
}

/// Lets an engine travel to a child of the launcher.
pub(crate) mod by_name {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::{ENGINES, NewEngine};

    pub fn serialize<S: Serializer>(new: &NewEngine, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(new().name())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<NewEngine, D::Error> {
        let name = String::deserialize(from)?;
        let found = ENGINES.iter().find(|new| new().name() == name);
        found.copied().ok_or_else(|| D::Error::custom("no such engine"))
    }
}
