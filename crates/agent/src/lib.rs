//! The agent: starts one host's instances, reports on them, and leaves no orphan.
//!
//! It decides nothing about the job, and talks only over its link to the launcher. It goes through
//! three phases:
//!
//! 1. `setup` describes the host, claims its devices and probes the other hosts.
//! 2. `start` starts the instances, with `spawn` and, for MPI ranks, `mpi`.
//! 3. `supervise` passes on their output and exits, and signals them. `sampler` looks inside them.
//!
//! The agent and its parent are both subreapers, and each kills all below it if the other dies. That
//! parent is the launcher on the launcher's own host, and a [`watchdog`] on any other.

mod debugger;
mod mpi;
mod python;
mod sampler;
mod setup;
mod spawn;
mod start;
mod supervise;
pub mod watchdog;

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use podrun_console::Error;
use podrun_devices::claims::Claims;
use podrun_process::signals::Signals;
use podrun_process::subreaper;
use podrun_protocol::{AgentEvent, Link};
use rustix::process::{self, Signal};

pub use self::mpi::{find_open_mpi, serve_rank_proxy, serve_ssh_proxy};

/// Runs this process as an agent. Its stdout is a socket, and is the link in both directions.
pub fn serve() -> io::Result<()> {
    let commands = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    let link = Link::new(&commands)?;
    let for_log = link.clone();
    // Our stderr may be that of ssh or srun, which the user sees only after a failure.
    podrun_log::redirect(move |line| _ = for_log.send(&AgentEvent::Log(line.into())));
    podrun_log::init(format!("agent {}", podrun_net::host_name()));
    let mut claims = Claims::default();
    let failure = run(&commands, &link, &mut claims)
        .unwrap_or_else(|error| Some(Error::new(format!("the agent cannot go on: {error}"))));
    let survivors = subreaper::kill_all(&[]);
    drop(claims);
    // If this fails the launcher is gone, and there is nobody to tell.
    let _ = link.send(&AgentEvent::Finished { failure, survivors });
    Ok(())
}

/// Returns why the job could not start, if it could not.
fn run(commands: &UnixStream, link: &Link, claims: &mut Claims) -> io::Result<Option<Error>> {
    // We leave the launcher's process group, so that no signal to that group kills both at once.
    process::setpgid(None, None)?;
    // If we are suspended when the launcher dies, we must wake up to kill the instances.
    process::set_parent_process_death_signal(Some(Signal::CONT))?;
    rustix::thread::set_name(c"podrun-agent")?;
    subreaper::adopt_orphans()?;
    let signals = Signals::capture(&[libc::SIGCHLD])?;
    match setup::await_assignment(commands, link, claims)? {
        Ok((assignment, resources)) => start::run(commands, link, signals, assignment, resources),
        Err(error) => Ok(Some(error)),
    }
}
