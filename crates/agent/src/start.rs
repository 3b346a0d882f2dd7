//! From an assignment to running instances.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podrun_console::Error;
use podrun_net::message;
use podrun_process::readable;
use podrun_process::signals::Signals;
use podrun_protocol::{AgentCommand, AgentEvent, Assignment, HEARTBEAT, Link};
use podrun_rendezvous::TransportConfig;

use crate::debugger::Debuggers;
use crate::mpi::OpenMpi;
use crate::mpi::detection::MpiDetector;
use crate::python::PythonHooks;
use crate::sampler::Sampler;
use crate::setup::host_info::JobResources;
use crate::setup::reachability::Peers;
use crate::spawn::Spawner;
use crate::spawn::cgroups::{MemoryCgroups, OomCounter};
use crate::spawn::starter::Starter;
use crate::supervise::instances::Instances;
use crate::supervise::pipes::Pipes;
use crate::supervise::{Agent, reap};

const MPI_START_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns when the instances have ended, or with why they could not start.
pub(crate) fn run(
    commands: &UnixStream,
    link: &Link,
    signals: Signals,
    assignment: Assignment,
    mut resources: JobResources,
) -> io::Result<Option<Error>> {
    let Assignment { host, host_index, shape, memory_limit_bytes, .. } = &assignment;
    let spawner = match Spawner::new(&assignment) {
        Ok(spawner) => spawner,
        Err(error) => return Ok(Some(error)),
    };
    let mpi = resources.mpirun.as_ref().map(|path| OpenMpi::open(&assignment, path)).transpose()?;
    let mut rendezvous =
        podrun_rendezvous::Server::open(host.instance_numbers(), host.is_crowded())?;
    let (mut network, router) = (assignment.network.clone(), resources.router.take());
    if let Some(network) = &mut network {
        if let (TransportConfig::Mpi(library), Some(mpi)) = (&mut network.transport, &mpi) {
            library.clone_from(&mpi.library);
        }
        rendezvous.connect(network, router)?;
    }
    let instances = host.instances.iter().map(|placement| placement.instance);
    let detects_mpi = mpi.is_none() && *host_index == 0 && shape.num_instances > 1;
    let debuggers =
        (shape.num_instances > 1).then(|| Debuggers::listen(link.clone()).ok()).flatten();
    let mut agent = Agent {
        commands,
        link,
        signals,
        instances: Instances::new(link, rendezvous, assignment.restarts_allowed > 0),
        pipes: Pipes::new()?,
        cgroups: memory_limit_bytes.and_then(|bytes| MemoryCgroups::new(instances, bytes)),
        oom_counter: OomCounter::new(),
        sampler: None,
        is_alone: false,
        recording: None,
        mpi,
        mpi_detector: detects_mpi.then(|| MpiDetector::new(&spawner.path).ok()).flatten(),
        peers: network.map(|network| Peers::new(&network, *host_index)).unwrap_or_default(),
        starter: Starter {
            assignment,
            spawner,
            debuggers,
            hooks: PythonHooks::new().ok().map(Arc::new),
        },
    };
    if let Err(failure) = await_rank_proxies(&mut agent)? {
        return Ok(failure);
    }
    if let Err(error) = start_instances(&mut agent)? {
        return Ok(Some(error));
    }
    agent.supervise().inspect_err(|_| agent.save_without_launcher()).map(|()| None)
}

/// Waits until `mpirun` has started a proxy for each instance. `Err(None)` if the job is cancelled.
fn await_rank_proxies(
    Agent { commands, link, signals, mpi, starter, .. }: &mut Agent<'_>,
) -> io::Result<Result<(), Option<Error>>> {
    let assignment = &starter.assignment;
    let (start, wanted) = (Instant::now(), assignment.host.instances.len());
    while let Some(mpi) = mpi.as_mut().filter(|mpi| mpi.num_proxies() < wanted) {
        if start.elapsed() > MPI_START_TIMEOUT {
            let cause = format!("Open MPI has started no ranks in {MPI_START_TIMEOUT:?}");
            return Ok(Err(Some(mpi.failure(&cause))));
        }
        let watched = [commands.as_fd(), signals.as_fd(), mpi.listener.as_fd()];
        let [command, signal, proxy] = readable(watched, None)?;
        if proxy && let Some((host, line)) = mpi.accept(assignment)? {
            link.send(&AgentEvent::MpiDaemonWanted(host, line))?;
        }
        match signal.then(|| signals.next()).transpose()? {
            Some((libc::SIGCHLD, _)) => {
                let failure = std::iter::from_fn(|| reap::next(None))
                    .find_map(|one| mpi.failure_of(one.pid, one.status.into()));
                if failure.is_some() {
                    return Ok(Err(failure));
                }
            }
            Some((other, _)) => link.send(&AgentEvent::Signalled(other))?,
            None => {}
        }
        match command.then(|| message::receive(*commands)).transpose()? {
            Some(AgentCommand::StartMpiDaemon(line)) => mpi.start_daemon(&line, assignment)?,
            Some(AgentCommand::Ping) => link.send(&AgentEvent::Alive)?,
            Some(AgentCommand::Sample { purpose, .. }) => {
                link.send(&AgentEvent::Samples(purpose, Vec::new()))?
            }
            Some(AgentCommand::Signal(libc::SIGSTOP | libc::SIGCONT)) => {}
            Some(AgentCommand::CheckReachability) | None => {}
            Some(_) => return Ok(Err(None)),
        }
    }
    Ok(Ok(()))
}

fn start_instances(agent: &mut Agent<'_>) -> io::Result<Result<(), Error>> {
    let mut last_heartbeat = Instant::now();
    agent.link.send(&AgentEvent::Starting)?;
    for planned in agent.starter.assignment.host.instances.clone() {
        if let Err(error) = agent.start_instance(&planned)? {
            return Ok(Err(error));
        }
        // Many instances on few cores may take longer to start than the launcher would wait.
        if last_heartbeat.elapsed() > HEARTBEAT {
            last_heartbeat = Instant::now();
            agent.link.send(&AgentEvent::Alive)?;
        }
    }
    if let Err(error) = agent.await_execs()? {
        return Ok(Err(error));
    }
    let Agent { link, instances, cgroups, mpi_detector, starter, .. } = agent;
    let unenforced = starter.assignment.memory_limit_bytes.filter(|_| cgroups.is_none());
    let sampler =
        Sampler::start(link.clone(), starter.hooks.clone(), unenforced, mpi_detector.is_some())?;
    instances.running.iter().for_each(|(pid, &one)| sampler.watch(one, pid.as_raw_pid()));
    agent.sampler = Some(sampler);
    Ok(Ok(()))
}
