//! Chooses the cores that each instance of one host is bound to.
//!
//! A quota limits how many cores are busy, not which. So the whole affinity mask is shared out:
//! were each container to take the first few cores, they would all take the same ones.

use std::ops::Range;

use crate::{Core, Inventory};

pub(crate) struct Share {
    pub cores: Vec<Core>,
    /// How many instances use these same cores for their threads, this one included.
    pub sharers: usize,
}

/// One share per instance. `devices` holds each instance's device numbers, in order.
pub(crate) fn bind(host: &Inventory, devices: &[Range<usize>], threads: usize) -> Vec<Share> {
    let mut cores = host.cores.clone();
    cores.sort_unstable();
    if !host.gpus.is_empty() {
        return near_gpus(host, &cores, devices);
    }
    within_nodes(&cores, devices, threads).unwrap_or_else(|| split(&cores, devices, threads))
}

/// A GPU instance gets its GPUs' whole NUMA nodes, which leaves room for its loader workers.
fn near_gpus(host: &Inventory, cores: &[Core], devices: &[Range<usize>]) -> Vec<Share> {
    let near = |devices: &Range<usize>| {
        let gpus = || devices.clone().map(|device| &host.gpus[device % host.gpus.len()]);
        let is_near = |id| gpus().any(|gpu| gpu.nearby_cores.binary_search(&id).is_ok());
        let nearby: Vec<_> = cores.iter().copied().filter(|core| is_near(core.id)).collect();
        if nearby.is_empty() { cores.to_vec() } else { nearby }
    };
    let sets: Vec<_> = devices.iter().map(near).collect();
    let sharers: Vec<_> =
        sets.iter().map(|set| sets.iter().filter(|&other| other == set).count()).collect();
    sets.into_iter().zip(sharers).map(|(cores, sharers)| Share { cores, sharers }).collect()
}

/// Keeps each instance inside the node where the middle of its even share falls. Gives up if that
/// would leave a node idle, or crowd a node of a host that has room.
fn within_nodes(cores: &[Core], devices: &[Range<usize>], threads: usize) -> Option<Vec<Share>> {
    let total = count(devices);
    let host_has_room = total * threads <= cores.len();
    let node_of =
        |own: &Range<usize>| cores[(own.start + own.end) * cores.len() / (2 * total)].node;

    let mut shares = Vec::new();
    for node in cores.chunk_by(|a, b| a.node == b.node) {
        let rest = &devices[shares.len()..];
        let here = &rest[..rest.iter().take_while(|own| node_of(own) == node[0].node).count()];
        if here.is_empty() || (host_has_room && count(here) * threads > node.len()) {
            return None;
        }
        shares.extend(split(node, here, threads));
    }
    Some(shares)
}

/// Cuts sorted `cores` in proportion to the devices, between physical cores where there are
/// enough. Where devices outnumber cores, an instance gets every core that its share touches.
fn split(cores: &[Core], devices: &[Range<usize>], threads: usize) -> Vec<Share> {
    let (first, total) = (devices[0].start, count(devices));
    let mut units: Vec<_> = cores.chunk_by(|a, b| a.physical == b.physical).collect();
    if units.len() < total * threads {
        units = cores.chunks(1).collect();
    }
    let cut = |own: &Range<usize>| {
        let (start, end) = ((own.start - first) * units.len(), (own.end - first) * units.len());
        let end = if total > units.len() { end.div_ceil(total) } else { end / total };
        Share { cores: units[start / total..end].concat(), sharers: 1 }
    };
    devices.iter().map(cut).collect()
}

fn count(devices: &[Range<usize>]) -> usize {
    devices.iter().map(ExactSizeIterator::len).sum()
}
