//! Checks which other hosts this one can reach: before the start, and when the job stalls.

use std::net::TcpStream;
use std::time::Duration;
use std::{io, thread};

use podrun_log::debug;
use podrun_net::Key;
use podrun_protocol::{AgentEvent, HostAddresses, Link, ProbeResult};
use podrun_rendezvous::Network;

const HOSTS_AT_ONCE: usize = 32;
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);

/// Tries each address of each other host, with the job's key.
pub(super) fn probe(hosts: &[HostAddresses], key: &Key, own: usize) -> Vec<(usize, ProbeResult)> {
    for_other_hosts(hosts, own, |(id, addresses)| {
        let results = podrun_net::connect_to_all(addresses, &key.for_host(*id), PROBE_TIMEOUT);
        let numbered = results.iter().zip(0..u32::BITS);
        let bits = numbered.map(|(result, bit)| u32::from(result.is_ok()) << bit).sum();
        let round_trip = results.iter().flatten().min().copied();
        let errors: Vec<_> = results.into_iter().filter_map(Result::err).collect();
        debug!("probed host {id} at {addresses:?}, of which {} failed", errors.len());
        let tried = || podrun_net::describe_errors(addresses, &errors);
        (*id, round_trip.map(|time| (bits, time)).ok_or_else(tried))
    })
}

/// Calls `visit` for all `hosts` but the one with our `own` id, many at once.
fn for_other_hosts<T: Send>(
    hosts: &[HostAddresses],
    own: usize,
    visit: impl Fn(&HostAddresses) -> T + Sync,
) -> Vec<T> {
    // Each host begins with the one after it, so that not all connect to the same one first.
    let (before, after) = hosts.split_at(hosts.partition_point(|(id, _)| *id < own));
    let others: Vec<_> = after.iter().chain(before).filter(|(id, _)| *id != own).collect();
    let (mut results, visit) = (Vec::new(), &visit);
    for some in others.chunks(HOSTS_AT_ONCE) {
        thread::scope(|scope| {
            let start = |&host| thread::Builder::new().spawn_scoped(scope, move || visit(host));
            let threads: Vec<_> = some.iter().map(start).collect();
            for (host, thread) in some.iter().zip(threads) {
                let result = thread.ok().and_then(|one| one.join().ok());
                results.push(result.unwrap_or_else(|| visit(host)));
            }
        });
    }
    results
}

/// Tells a dead network from a stall of the program, since Gloo or MPI would wait for ever.
#[derive(Clone, Default)]
pub(crate) struct Peers {
    hosts: Vec<HostAddresses>,
    own: usize,
    timeout: Duration,
}

impl Peers {
    pub fn new(network: &Network, host_index: usize) -> Self {
        let hosts = network.hosts.iter().map(|host| (host.id, host.addresses.clone())).collect();
        Self { hosts, own: network.hosts[host_index].id, timeout: network.link_timeout() }
    }

    /// Reports each host that accepts no TCP connection. Even a busy host's kernel would accept it.
    pub fn check(&self, link: Link) -> io::Result<()> {
        let Self { hosts, own, timeout } = self.clone();
        let check = move |(id, addresses): &HostAddresses| {
            let connect = |time| {
                let errors =
                    addresses.iter().map(|one| TcpStream::connect_timeout(one, time).err());
                errors.collect::<Option<Vec<_>>>().map_or(Ok(()), Err)
            };
            let may_pass = |errors: &Vec<io::Error>| {
                errors.iter().any(|error| error.kind() != io::ErrorKind::ConnectionRefused)
            };
            let errors = podrun_net::retry(timeout, connect, may_pass).err()?;
            let why = format!("{}: {}", addresses.last()?.ip(), errors.last()?.kind());
            link.send(&AgentEvent::Unreachable(*id, why)).ok()
        };
        thread::Builder::new().spawn(move || for_other_hosts(&hosts, own, check)).map(drop)
    }
}
