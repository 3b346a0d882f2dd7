//! Makes the instances real ranks of Open MPI, while they stay the agent's children.
//!
//! The first host's agent runs `mpirun`. Each rank that it starts is a *proxy*, which hands its
//! variables to the agent and waits. The agent starts the instance with them, and to Open MPI's
//! daemon that is the rank. `mpirun` also gets a proxy for `ssh`, so that the agents start those
//! daemons. They thus need no second login, and cannot outlive the job.

pub(crate) mod detection;
mod mpirun;
mod proxies;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use podrun_console::Error;
use podrun_layout::{Instance, Placement};
use podrun_log::debug;
use podrun_net::{PortClaim, message};
use podrun_process::child::CapturedOutput;
use podrun_process::{ExitReason, child, user_socket};
use podrun_protocol::{Assignment, MpiOptions, Program};
use rustix::process::Pid;

use self::mpirun::{NO_DOMAIN, agent_program, binds, mpi_hosts, mpirun_command};
use self::proxies::{PROGRAM, ProxyMessage, RankContext, SOCKET, Variables};
pub use self::proxies::{serve_rank_proxy, serve_ssh_proxy};

/// A proxy's variables that instances do not get. Its shell has set most. Open MPI 4 puts its own
/// folder first in `PATH`, so that `/usr/bin/python3` would hide the user's.
const NOT_OF_MPI: [&str; 7] = [SOCKET, PROGRAM, "_", "OLDPWD", "PATH", "PWD", "SHLVL"];

const TIMEOUT: Duration = Duration::from_secs(20);

/// Returns the first `mpirun` in the `PATH` of `program`, and its version, if it is Open MPI's.
pub fn find_open_mpi(program: Option<&Program>) -> Result<(PathBuf, String), Error> {
    let unusable = |why: &str| {
        Error::usage(format!(
            "--engine mpi needs Open MPI, and {why}; install it, or put it first in PATH"
        ))
    };
    let mpirun =
        Program::tool("mpirun", program).locate().map_err(|_| unusable("there is no mpirun"))?;
    let mut query = Command::new(&mpirun);
    query.arg("--version");
    let answer = child::output(query, TIMEOUT).unwrap_or_default();
    let line = answer.lines().find(|line| line.contains("Open MPI") || line.contains("OpenRTE"));
    let version = line.and_then(|line| line.split_whitespace().last());
    let version = version.ok_or_else(|| unusable(&format!("{mpirun:?} is not its mpirun")))?;
    Ok((mpirun, version.into()))
}

/// This host's part of Open MPI.
pub(crate) struct OpenMpi {
    pub listener: UnixListener,
    pub library: Option<PathBuf>,
    name: String,
    output: CapturedOutput,
    /// The process of `mpirun`, or of the shell that runs this host's daemon.
    starter: Option<Pid>,
    /// A proxy exits when its stream is closed.
    proxies: HashMap<Instance, (UnixStream, RankContext)>,
    /// Where `mpirun` or the daemon listens, if the job has a range of ports.
    port: Option<PortClaim>,
}

impl OpenMpi {
    pub fn open(assignment: &Assignment, mpirun: &Path) -> io::Result<Self> {
        let (listener, name) = user_socket::listen("ranks")?;
        let (library, output) =
            (podrun_rendezvous::mpi_library_beside(mpirun), CapturedOutput::new()?);
        let ports = assignment.endpoint.ports;
        let port = ports.map(|_| PortClaim::new(ports)).transpose()?;
        let (starter, proxies) = Default::default();
        let mut mpi = Self { listener, library, name, output, starter, proxies, port };
        if assignment.host_index == 0 {
            let port = mpi.port.as_ref().map(|claim| claim.port);
            mpi.start(mpirun_command(assignment, mpirun, port), assignment)?;
        }
        Ok(mpi)
    }

    /// Runs the line with which `mpirun` would have had `ssh` start this host's daemon.
    pub fn start_daemon(&mut self, line: &OsStr, assignment: &Assignment) -> io::Result<()> {
        debug!("starting Open MPI's daemon");
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(line);
        self.start(command, assignment)
    }

    fn start(&mut self, mut command: Command, assignment: &Assignment) -> io::Result<()> {
        // In an allocation, Open MPI would ask Slurm for hosts, and start a step of its own.
        let of_slurm = env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"SLURM"));
        of_slurm.for_each(|(name, _)| _ = command.env_remove(name));
        command.envs(assignment.program.variables.iter().cloned());
        command.env(SOCKET, &self.name).env(PROGRAM, agent_program());
        command.stdin(Stdio::null()).stdout(self.output.writer()?).stderr(self.output.writer()?);
        self.starter = Some(Pid::from_child(&child::spawn(command, None)?));
        Ok(())
    }

    /// Accepts one proxy. For that of `ssh`, returns the index of the host and its daemon's line.
    pub fn accept(&mut self, assignment: &Assignment) -> io::Result<Option<(usize, OsString)>> {
        let (stream, _) = self.listener.accept()?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        match user_socket::is_same_user(&stream).then(|| message::receive(&stream)) {
            Some(Ok(ProxyMessage::Rank(rank, mut context))) => {
                if !assignment.host.instance_numbers().contains(&rank) {
                    return Err(io::Error::other(format!(
                        "mpirun has started rank {rank} here; name each machine once"
                    )));
                }
                context.variables.retain(|(name, value)| {
                    !NOT_OF_MPI.iter().any(|other| name == other)
                        && env::var_os(name).as_ref() != Some(value)
                });
                self.proxies.insert(Instance(rank), (stream, context));
                Ok(None)
            }
            Some(Ok(ProxyMessage::Daemon(host, line))) => {
                let index = mpi_hosts(assignment).iter().position(|(name, _)| {
                    *name == host || name.strip_suffix(NO_DOMAIN) == Some(&host)
                });
                let unknown =
                    || io::Error::other(format!("mpirun asks for an unknown host {host}"));
                Ok(Some((index.ok_or_else(unknown)?, line)))
            }
            _ => Ok(None),
        }
    }

    pub fn num_proxies(&self) -> usize {
        self.proxies.len()
    }

    /// Returns the variables that make `instance` a rank.
    pub fn variables(&self, instance: Instance, assignment: &Assignment) -> Variables {
        let (is_crowded, interface) =
            (assignment.host.is_crowded(), &assignment.endpoint.interface);
        let excludes = assignment.program.variable("OMPI_MCA_btl_tcp_if_exclude").is_some();
        let defaults = [
            ("OMPI_MCA_mpi_yield_when_idle", is_crowded.then(|| "1".into())),
            // Otherwise mpi4py loads the first MPI library that it finds.
            ("MPI4PY_LIBMPI", self.library.clone().map(OsString::from)),
            ("OMPI_MCA_btl_tcp_if_include", (!excludes).then(|| interface.into())),
        ];
        let defaults = defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none());
        let of_mpirun =
            self.proxies.get(&instance).into_iter().flat_map(|it| it.1.variables.clone());
        of_mpirun.chain(defaults.filter_map(|(name, value)| Some((name.into(), value?)))).collect()
    }

    /// Returns `planned` with any cores that the user has had Open MPI choose, and the rank's
    /// directory.
    pub fn place(&self, planned: &Placement, options: &MpiOptions) -> (Placement, Option<PathBuf>) {
        let context = self.proxies.get(&planned.instance).map(|(_, context)| context);
        let cores = context.filter(|_| binds(options)).map_or(&planned.cores, |one| &one.cores);
        let is_told = options.arguments().next().is_some();
        let directory = context.filter(|_| is_told).map(|one| one.directory.clone().into());
        (Placement { cores: cores.clone(), ..planned.clone() }, directory)
    }

    /// Tells Open MPI that the rank has succeeded. It never hears of a failure, as podrun ends the
    /// job.
    pub fn release(&mut self, instance: Instance) {
        self.proxies.remove(&instance);
    }

    /// Returns the error, if `pid` is Open MPI's process and has failed.
    pub fn failure_of(&self, pid: Pid, status: ExitReason) -> Option<Error> {
        (Some(pid) == self.starter && status != ExitReason::Code(0))
            .then(|| self.failure(&format!("Open MPI {status}")))
    }

    pub fn output(&self) -> Vec<String> {
        self.output.quoted("Open MPI")
    }

    pub fn failure(&self, cause: &str) -> Error {
        Error { details: self.output(), ..Error::new(cause) }
    }
}
