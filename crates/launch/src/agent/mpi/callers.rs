//! The two programs that Open MPI starts for us. Each tells its host's agent, and does no more.

use std::ffi::{OsStr, OsString};
use std::{env, io};

use podrun_net::message;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use super::{SOCKET, Variables};
use crate::own_socket;

/// How Open MPI has started a rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Setting {
    pub variables: Variables,
    pub cores: Vec<usize>,
    pub directory: OsString,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Caller {
    Rank(usize, Setting),
    /// A host, and a shell line for it.
    Daemon(String, OsString),
}

/// Returns when the agent hangs up.
fn call(caller: &Caller) -> io::Result<()> {
    let mut stream = own_socket::connect(&env::var(SOCKET).map_err(io::Error::other)?)?;
    message::send(&stream, caller)?;
    io::copy(&mut stream, &mut io::sink()).map(drop)
}

pub(crate) fn stand_in_for_rank() -> io::Result<()> {
    let rank = env::var("OMPI_COMM_WORLD_RANK").ok().and_then(|rank| rank.parse().ok());
    let mask = sched_getaffinity(None)?;
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
    call(&Caller::Rank(
        rank.ok_or_else(|| io::Error::other("it has no rank"))?,
        Setting {
            variables: env::vars_os().collect(),
            cores,
            directory: env::current_dir()?.into(),
        },
    ))
}

/// In the place of `ssh`, and with its arguments.
pub(crate) fn ask_for_daemon(arguments: &[OsString]) -> io::Result<()> {
    let (host, words) =
        arguments.split_first().ok_or_else(|| io::Error::other("it names no host"))?;
    call(&Caller::Daemon(host.to_string_lossy().into_owned(), words.join(OsStr::new(" "))))
}
