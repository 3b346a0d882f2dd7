//! What runs on the user's machine, and drives their `kubectl`.
//!
//! `start` makes the `objects`, and awaits their pods. `follow` then copies the job's output and its
//! record, and removes the objects after its end. `commands` are for a job that runs already.

mod archive;
pub(crate) mod commands;
pub(crate) mod follow;
mod following;
pub(crate) mod guard;
mod kubectl;
mod manifests;
mod mirror;
mod objects;
mod obstacles;
mod rights;
mod session;
pub(crate) mod start;
mod template;
mod waiting;
mod wishes;
