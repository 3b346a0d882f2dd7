//! The collectives over real shared memory, TCP and rendezvous, with a thread for each instance.
//! Instances that are processes are tested with the launcher.

mod buffers;
mod collectives;
mod encryption;
mod faults;
mod gradients;
mod hosts;
mod messages;
mod schedule;
mod traffic;

use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use podrun_collective::{Group, join};
use podrun_layout::Instance;
use podrun_net::Key;
use podrun_rendezvous::{Address, Network, NetworkHost, Router, Server, TransportConfig};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Config::default() }
}

/// The number of instances on each host: often one host, and up to ten.
fn placements() -> impl Strategy<Value = Vec<usize>> {
    let several = |each, hosts| proptest::collection::vec(each, hosts);
    prop_oneof![
        3 => (1..8usize).prop_map(|all| vec![all]),
        3 => several(1..4usize, 2..5),
        1 => several(2..4, 2..4),
        1 => several(1..2, 2..8),
        1 => several(1..3, 5..11),
    ]
}

/// One for each host, with `counts` instances, joined over loopback.
fn open_hosts(counts: &[usize]) -> Vec<Server> {
    // Like the round trip, this goes by the counts, so that a test of several placements has both.
    open_hosts_by(counts, counts[0] != 2, |port| port)
}

/// The hosts reach a router's port at the one that `relay` returns for it.
fn open_hosts_by(counts: &[usize], is_encrypted: bool, relay: impl Fn(u16) -> u16) -> Vec<Server> {
    let key = Key::random().unwrap();
    let routers: Vec<_> =
        (0..counts.len()).map(|host_id| Router::open(&key, host_id, None).unwrap()).collect();
    let host = |(host_id, router): (usize, &Router)| {
        let first = counts[..host_id].iter().sum();
        let addresses = vec![(Ipv4Addr::LOCALHOST, relay(router.port())).into()];
        NetworkHost {
            name: format!("host{host_id}"),
            instances: first..first + counts[host_id],
            id: host_id,
            addresses,
        }
    };
    let network = Network {
        hosts: routers.iter().enumerate().map(host).collect(),
        transport: TransportConfig::Tcp { key, is_encrypted },
        timeout: Network::DEFAULT_TIMEOUT,
        // Distant hosts have other rounds and pieces.
        round_trip: Duration::from_millis(u64::from(counts[counts.len() - 1] == 2)),
    };
    let open = |(host, router): (&NetworkHost, _)| {
        let mut rendezvous = Server::open(host.instances.clone(), counts != [2]).unwrap();
        if counts.len() > 1 {
            rendezvous.connect(&network, Some(router)).unwrap();
        }
        rendezvous
    };
    network.hosts.iter().zip(routers).map(open).collect()
}

/// Serves the hosts while `body` runs with each instance's address.
fn serving<T: Send>(
    mut hosts: Vec<Server>,
    counts: &[usize],
    body: impl FnOnce(&[Address]) -> T + Send,
) -> T {
    let addresses: Vec<_> =
        hosts.iter().zip(counts).flat_map(|(host, &count)| vec![host.address(); count]).collect();
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let nap = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
            while !is_done.load(Ordering::Relaxed) {
                let mut polled: Vec<_> =
                    hosts.iter().map(|host| PollFd::new(host, PollFlags::IN)).collect();
                poll(&mut polled, Some(&nap)).unwrap();
                hosts.iter_mut().for_each(|host| _ = host.serve().unwrap());
            }
        });
        let result = scope.spawn(|| body(&addresses)).join();
        is_done.store(true, Ordering::Relaxed);
        result.unwrap()
    })
}

/// Runs `body` as each instance of a job on hosts with `counts`, and returns what each returned.
fn job_on<T: Send>(counts: &[usize], body: impl Fn(usize, Group) -> T + Sync) -> Vec<T> {
    job_of(open_hosts(counts), counts, body)
}

fn job_of<T: Send>(
    hosts: Vec<Server>,
    counts: &[usize],
    body: impl Fn(usize, Group) -> T + Sync,
) -> Vec<T> {
    serving(hosts, counts, |addresses| {
        let instances = addresses.len();
        let instance = |own| body(own, join(&addresses[own], Instance(own), instances).unwrap());
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..instances).map(|own| scope.spawn(move || instance(own))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    })
}

fn job<T: Send>(instances: usize, body: impl Fn(usize, Group) -> T + Sync) -> Vec<T> {
    job_on(&[instances], body)
}

/// On one host, on two, and with a host for each.
fn job_anywhere(instances: usize, body: impl Fn(usize, Group) + Sync) {
    for counts in [vec![instances], vec![instances - 1, 1], vec![1; instances]] {
        job_on(&counts, &body);
    }
}

/// The definition of the tree, written down plainly. Absent leaves are left out of their sums.
fn tree_sum(leaves: &[Option<f32>]) -> Option<f32> {
    if leaves.len() <= 1 {
        return leaves.first().copied().flatten();
    }
    let (left, right) = leaves.split_at(leaves.len() / 2);
    match (tree_sum(left), tree_sum(right)) {
        (Some(left), Some(right)) => Some(left + right),
        (left, right) => left.or(right),
    }
}

/// The bits that podrun should give for `value`: it has one NaN.
fn expected_bits(value: f32) -> u32 {
    if value.is_nan() { f32::NAN } else { value }.to_bits()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn hash_of(key: [usize; 3]) -> u64 {
    let mix =
        |hash: u64, word| (hash.rotate_left(29) ^ word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    key.into_iter().chain([1, 2]).fold(7, mix) >> 16
}

/// A value for one element of one leaf. Most elements get values whose order of addition shows;
/// some get −0.0 in every leaf, and some an occasional zero, infinity or NaN.
fn test_value(seed: usize, leaf: usize, element: usize) -> f32 {
    let draw = hash_of([seed, leaf, element]);
    let special =
        [0.0, -0.0, f32::INFINITY, f32::NEG_INFINITY, f32::from_bits(0xffc0_1234), f32::MAX];
    match element % 8 {
        0 => -0.0,
        1 if draw.is_multiple_of(5) => special[(draw / 5) as usize % special.len()],
        _ => (draw as i32) as f32 / (1 << ((draw >> 32) % 12)) as f32,
    }
}
