//! Moves packets from one instance of a host to another, without rounds.
//!
//! Each instance has a segment, with a *ring* of slots for each sender. The sender fills a slot and
//! counts it as written. The receiver reads it and counts it as read, which gives it back.
#![allow(unsafe_code, reason = "lends out slots under the protocol above")]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use podrun_layout::Instance;
use podrun_rendezvous::mapping::{Atomic, Mapping};

use super::endpoint::Endpoint;
use crate::call;
use crate::error::Result;
use crate::transport::mpi;

/// A packet has the same limit on every transport.
pub(crate) const PACKET_BYTES: usize = mpi::PIECE_BYTES;
const SLOTS: usize = 8;
const RING_BYTES: usize = size_of::<Header>() + SLOTS * PACKET_BYTES;
/// This sets the segments' ids apart from those of groups.
const SEGMENT_NAME: u64 = u64::from_le_bytes(*b"messages");

#[repr(C, align(128))]
struct Count(AtomicU64);

#[repr(C)]
struct Header {
    read: Count,
    written: Count,
    lens: [AtomicU64; SLOTS],
}

// SAFETY: all its fields consist of atomic integers.
unsafe impl Atomic for Header {}

/// This instance's end of all its rings.
pub(crate) struct Rings {
    pub endpoint: Arc<Endpoint>,
    /// The instances that share memory with this one, including it.
    pub here: Range<usize>,
    /// The segments by their receivers. Each is mapped at its first use.
    segments: HashMap<Instance, Mapping>,
}

impl Rings {
    /// Only an instance's first call gets them, so that a ring has one writer and one reader.
    pub fn claim(endpoint: &Arc<Endpoint>) -> Option<Self> {
        let here = match &endpoint.network {
            Some(network) => network.local_instances(endpoint.instance),
            None => endpoint.local_instances(),
        };
        let rings = Self { endpoint: Arc::clone(endpoint), here, segments: HashMap::new() };
        endpoint.claim_messages().then_some(rings)
    }

    /// Writes `head` and `rest` as one packet. Returns whether there was room.
    pub fn write(&mut self, to: Instance, [head, rest]: [&[u8]; 2]) -> Result<bool> {
        let (mapping, ring) = self.ring(self.endpoint.instance, to)?;
        let (header, len) = (&mapping.atomics::<Header>(ring, 1)[0], head.len() + rest.len());
        let written = header.written.0.load(Relaxed);
        if written - header.read.0.load(Acquire) == SLOTS as u64 {
            return Ok(false);
        }
        assert!(len <= PACKET_BYTES);
        // SAFETY: the receiver has given this slot back, and takes it only once it is counted.
        let packet = unsafe { mapping.slice_mut::<u8>(slot(ring, written), len) };
        packet[..head.len()].copy_from_slice(head);
        packet[head.len()..].copy_from_slice(rest);
        header.lens[written as usize % SLOTS].store(len as u64, Relaxed);
        header.written.0.store(written + 1, Release);
        Ok(true)
    }

    /// Shows the next packet to `take`, if one has come.
    pub fn read<T>(&mut self, from: Instance, take: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let (mapping, ring) = self.ring(from, self.endpoint.instance)?;
        let header = &mapping.atomics::<Header>(ring, 1)[0];
        let read = header.read.0.load(Relaxed);
        if header.written.0.load(Acquire) == read {
            return Ok(None);
        }
        let len = header.lens[read as usize % SLOTS].load(Relaxed) as usize;
        // SAFETY: the sender has counted this slot, and leaves it alone until we give it back.
        let taken = take(unsafe { mapping.slice(slot(ring, read), len.min(PACKET_BYTES)) });
        header.read.0.store(read + 1, Release);
        Ok(Some(taken))
    }

    /// The segment that holds a ring, and the ring's offset in it.
    fn ring(&mut self, from: Instance, to: Instance) -> Result<(&Mapping, usize)> {
        let mapping = match self.segments.entry(to) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let holders: Vec<_> = self.here.clone().map(Instance).collect();
                let id = call::digest([SEGMENT_NAME, to.0 as u64]);
                new.insert(self.endpoint.map(id, holders.len() * RING_BYTES, &holders)?)
            }
        };
        Ok((mapping, (from.0 - self.here.start) * RING_BYTES))
    }
}

/// The offset of the packet with this `number`.
fn slot(ring: usize, number: u64) -> usize {
    ring + size_of::<Header>() + number as usize % SLOTS * PACKET_BYTES
}
