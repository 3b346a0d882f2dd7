//! Joins a job that an external launcher (torchrun, `mpirun`, `srun`) started, so it has no agents.
//!
//! The instances first all-gather which machine each is on. The first instance of each host then
//! runs the rendezvous server on a thread, and a second all-gather spreads the servers' addresses.

mod tcp;

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use podrun_layout::{Instance, limits, variables};
use podrun_log::debug;
use podrun_net::{Key, PortClaim, PortRange};
use podrun_rendezvous::{Address, Network, NetworkHost, Router, Server, TransportConfig};
use procfs::process::Process;
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::tcp::TcpBootstrap;
use crate::error::{Error, Result};
use crate::group::{self, Group};
use crate::transport::mpi;

/// Over MPI, each instance's message in an all-gather is padded to this length.
const MPI_MESSAGE_BYTES: usize = 512;
const MPI_LAUNCHERS: [&str; 6] = ["mpirun", "mpiexec", "orterun", "orted", "prte", "prted"];

/// How the instances find each other.
pub enum Bootstrap {
    /// They are the ranks of Open MPI.
    Mpi,
    /// Instance 0 listens on one of a few ports from `first_port` on.
    Tcp {
        /// Names and addresses, of which at least one is that of instance 0's host.
        hosts: Vec<String>,
        /// The first port that instance 0 tries, which is the same on all instances.
        first_port: u16,
        /// The job's key.
        key: Key,
    },
}

/// Joins as `instance` of `instances`, and waits for all. Also returns those on this machine.
pub fn join_external(
    bootstrap: &Bootstrap,
    instance: Instance,
    instances: usize,
) -> Result<(Group, Vec<Instance>)> {
    let (address, local) = find_server(bootstrap, instance, instances)
        .map_err(|error| Error::Setup(format!("cannot join the job: {error}")))?;
    let group = group::join(&address, instance, instances)?;
    // An instance that runs a server must not exit before the others have joined through it.
    group.barrier().map(|()| (group, local))
}

/// A port on which a framework may listen. It is 0, for any, unless the job has a range.
pub fn free_port() -> io::Result<u16> {
    port_range()?.map_or(Ok(0), |range| Ok(PortClaim::new(Some(range))?.port))
}

fn port_range() -> io::Result<Option<PortRange>> {
    PortRange::of_variable(variables::text(variables::PORTS)).map_err(io::Error::other)
}

fn find_server(
    bootstrap: &Bootstrap,
    instance: Instance,
    instances: usize,
) -> io::Result<(Address, Vec<Instance>)> {
    let ports = port_range()?;
    let (mut tcp, transport) = match bootstrap {
        Bootstrap::Mpi => {
            debug!("looking for the other instances through Open MPI");
            let library = library_of_launcher();
            mpi::start(library.as_deref(), instance, instances)?;
            (None, TransportConfig::Mpi(library))
        }
        Bootstrap::Tcp { hosts, first_port, key } => {
            debug!("looking for the other instances over TCP, through instance 0");
            let root = (&hosts[..], *first_port, ports);
            let mut tcp = Some(TcpBootstrap::open(root, key, instance, instances)?);
            let is_trusted = variables::text(variables::NO_ENCRYPTION).is_some_and(|it| it == "1");
            let is_encrypted = all_gather(&mut tcp, &is_trusted)?.contains(&false);
            (tcp, TransportConfig::Tcp { key: *key, is_encrypted })
        }
    };
    let machines: Vec<(String, String)> =
        all_gather(&mut tcp, &(podrun_net::network_id(), podrun_net::host_name()))?;
    let blocks = blocks(&machines);
    debug!("all instances have come; they share memory in the blocks {blocks:?}");
    let host_id = blocks.partition_point(|block| block.end <= instance.0);
    let local = (0..instances).filter(|&other| machines[other] == machines[instance.0]);
    let local: Vec<_> = local.map(Instance).collect();

    let mut served = None;
    if blocks[host_id].start == instance.0 {
        let is_crowded =
            thread::available_parallelism().is_ok_and(|cores| local.len() > cores.get());
        let router = match transport {
            TransportConfig::Tcp { key, .. } if blocks.len() > 1 => {
                Some(Router::open(&key, host_id, ports)?)
            }
            _ => None,
        };
        served = Some((Server::open(blocks[host_id].clone(), is_crowded)?, router));
    }
    let own = served.as_ref().map(|(server, router)| {
        let addresses = router.as_ref().map(|router| podrun_net::addresses(router.port()));
        (server.address(), addresses.unwrap_or_default())
    });
    let servers: Vec<_> = all_gather(&mut tcp, &own)?.into_iter().flatten().collect();
    if let Some((mut rendezvous, router)) = served {
        let host = |(id, instances): (usize, Range<usize>)| {
            let (name, addresses) = (machines[instances.start].1.clone(), servers[id].1.clone());
            NetworkHost { name, instances, id, addresses }
        };
        let hosts: Vec<_> = blocks.into_iter().enumerate().map(host).collect();
        if hosts.len() > 1 {
            let (timeout, round_trip) = (Network::DEFAULT_TIMEOUT, Duration::ZERO);
            let network = Network { hosts, transport, timeout, round_trip };
            rendezvous.connect(&network, router)?;
        }
        rendezvous.server = Some(instance);
        thread::Builder::new().name("podrun-rendezvous".into()).spawn(|| serve(rendezvous))?;
    }
    Ok((servers[host_id].0, local))
}

/// Splits the instances into hosts. Only consecutive instances share memory, so placing them
/// round-robin makes several hosts of one machine. That is slower, but gives the same bits.
fn blocks(machines: &[(String, String)]) -> Vec<Range<usize>> {
    let runs =
        machines.chunk_by(PartialEq::eq).flat_map(|run| run.chunks(limits::INSTANCES_PER_HOST));
    let block = |end: &mut usize, run: &[_]| Some(std::mem::replace(end, *end + run.len())..*end);
    runs.scan(0, block).collect()
}

fn all_gather<T: Serialize + DeserializeOwned>(
    tcp: &mut Option<TcpBootstrap>,
    own: &T,
) -> io::Result<Vec<T>> {
    let mut message = postcard::to_stdvec(own).map_err(io::Error::other)?;
    let messages = match tcp {
        Some(tcp) => tcp.all_gather(message)?,
        None => {
            message.resize(MPI_MESSAGE_BYTES, 0);
            mpi::all_gather(&message)?.chunks(MPI_MESSAGE_BYTES).map(<[u8]>::to_vec).collect()
        }
    };
    messages.iter().map(|message| postcard::from_bytes(message).map_err(io::Error::other)).collect()
}

fn serve(mut rendezvous: Server) -> io::Result<()> {
    loop {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&rendezvous, PollFlags::IN)], None))?;
        rendezvous.serve()?;
    }
}

/// The MPI library of the `mpirun` that started this process. Several versions may be installed,
/// and only that one can talk to its daemons.
fn library_of_launcher() -> Option<PathBuf> {
    let parent = |child: &Process| Process::new(child.stat().ok()?.ppid).ok();
    let programs =
        std::iter::successors(Process::myself().ok(), parent).filter_map(|one| one.exe().ok());
    let mut launchers =
        programs.filter(|file| MPI_LAUNCHERS.iter().any(|name| file.ends_with(name)));
    podrun_rendezvous::mpi_library_beside(&launchers.next()?)
}
