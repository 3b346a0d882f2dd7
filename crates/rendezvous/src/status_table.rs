//! The state of each instance of a host: asleep, failed or gone. Instances and their agent read it.
//!
//! Each instance has a futex, on which those who wait for it sleep. The instance wakes them after
//! it has published something, but only if someone sleeps, so busy instances make no system call.
//! Only the first sleeper writes to the futex, so a straggler's cache line is not contended.
#![allow(unsafe_code, reason = "marks an entry as safe to share")]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use podrun_layout::Instance;
use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::sched_getcpu;
use serde::{Deserialize, Serialize};

use crate::counters::{Counters, SharedText};
use crate::mapping::{Atomic, Mapping};

/// How long a sleep lasts before the sleeper looks for a deadlock.
const SLEEP_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const NOBODY: u32 = u32::MAX;
/// The lowest bit of the futex word. Adding it once more clears it, and counts a wake-up.
const HAS_WAITERS: u32 = 1;

/// The description of a collective call, which only the `collective` crate interprets.
pub type CallWords = [u64; 3];

/// Why an instance cannot go on.
#[derive(Debug, Serialize, Deserialize)]
pub struct InstanceFailure {
    /// The instance that was lost, which may be the failed one. Mismatched calls have no culprit.
    pub culprit: Option<Instance>,
    /// The error's message.
    pub message: String,
}

#[repr(C, align(128))]
struct TableEntry {
    /// The futex word: a count of wake-ups, and [`HAS_WAITERS`].
    wakeups: AtomicU32,
    is_gone: AtomicU32,
    lost_peer: AtomicU32,
    sleeps: AtomicU32,
    /// The core on which the instance last waited, plus 1.
    core: AtomicU32,
    /// A [`Sleep`], or 0 while it is awake.
    sleep: AtomicU64,
    /// The call in which it last slept.
    call: [AtomicU64; 3],
    failure: SharedText<1988>,
    counters: Counters,
}

// SAFETY: all its fields consist of atomic integers.
unsafe impl Atomic for TableEntry {}

/// One sleep, packed into a word: the awaited entry plus 1, the sleep's serial number, and the
/// value of that entry's futex.
#[derive(Clone, Copy, PartialEq)]
struct Sleep(u64);

impl Sleep {
    fn new(entry: usize, serial: u32, wakeups: u32) -> Self {
        Self((entry as u64 + 1) << 48 | u64::from(serial as u16) << 32 | u64::from(wakeups))
    }

    fn entry(self) -> Option<usize> {
        ((self.0 >> 48) as usize).checked_sub(1)
    }

    fn wakeups(self) -> u32 {
        self.0 as u32
    }
}

/// One entry in shared memory for each instance of a host.
pub struct StatusTable {
    mapping: Mapping,
    instances: Range<usize>,
}

impl StatusTable {
    /// The size of the segment for this many instances.
    pub fn bytes(instances: usize) -> usize {
        instances * size_of::<TableEntry>()
    }

    /// Maps the table of `instances` from `segment`.
    pub fn map(segment: &OwnedFd, instances: Range<usize>) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(segment, Self::bytes(instances.len()))?, instances })
    }

    #[inline]
    fn entry(&self, instance: Instance) -> &TableEntry {
        &self.mapping.atomics(0, self.instances.len())[instance.0 - self.instances.start]
    }

    /// The counters of `instance`.
    #[inline]
    pub fn counters(&self, instance: Instance) -> &Counters {
        &self.entry(instance).counters
    }

    /// Records the core that the calling instance runs on.
    #[inline]
    pub fn note_core(&self, instance: Instance) {
        let (noted, core) = (&self.entry(instance).core, sched_getcpu() as u32 + 1);
        if noted.load(Relaxed) != core {
            noted.store(core, Relaxed);
        }
    }

    /// Whether the two last waited on different cores.
    #[inline]
    pub fn are_apart(&self, one: Instance, other: Instance) -> bool {
        let [one, other] = [one, other].map(|instance| self.entry(instance).core.load(Relaxed));
        one != other && one != 0 && other != 0
    }

    /// Wakes those who wait for `instance`.
    #[inline]
    pub fn wake(&self, instance: Instance) {
        let entry = self.entry(instance);
        // Pairs with the fence in `sleep`: we see the sleeper, or it sees what we posted.
        fence(SeqCst);
        let woken =
            |wakeups: u32| (wakeups & HAS_WAITERS != 0).then(|| wakeups.wrapping_add(HAS_WAITERS));
        if entry.wakeups.fetch_update(SeqCst, Relaxed, woken).is_ok() {
            // It fails only on a bad address.
            let _ = futex::wake(&entry.wakeups, Flags::empty(), i32::MAX as u32);
        }
    }

    fn wake_all(&self) {
        self.instances.clone().for_each(|instance| self.wake(Instance(instance)));
    }

    /// Unless `is_ready`, sleeps until `peer` wakes its waiters or a timeout has passed. If this
    /// sleep is part of a deadlock, returns the instances in it, with their calls.
    pub fn sleep(
        &self,
        (instance, call): (Instance, CallWords),
        peer: Instance,
        is_ready: impl FnOnce() -> bool,
    ) -> Option<Vec<(Instance, CallWords)>> {
        let (own, theirs) = (self.entry(instance), self.entry(peer));
        let awaited = |wakeups: u32| (wakeups & HAS_WAITERS == 0).then_some(wakeups | HAS_WAITERS);
        let (Ok(wakeups) | Err(wakeups)) = theirs.wakeups.fetch_update(SeqCst, SeqCst, awaited);
        let wakeups = wakeups | HAS_WAITERS;
        fence(SeqCst);
        let mut deadlock = None;
        if !is_ready() {
            own.call.iter().zip(call).for_each(|(word, value)| word.store(value, Relaxed));
            let serial = own.sleeps.fetch_add(1, Relaxed);
            own.sleep.store(Sleep::new(peer.0 - self.instances.start, serial, wakeups).0, SeqCst);
            let woken = futex::wait(&theirs.wakeups, Flags::empty(), wakeups, Some(&SLEEP_TIMEOUT));
            if woken == Err(rustix::io::Errno::TIMEDOUT) {
                deadlock = self.deadlock(instance);
            }
            own.sleep.store(0, SeqCst);
        }
        deadlock
    }

    /// An instance wakes its waiters before it sleeps. So if, at one moment, each instance of a
    /// cycle sleeps on the next, whose futex has not changed since, none has what it waits for, and
    /// none ever will. Reading the same cycle twice proves that there was such a moment.
    fn deadlock(&self, start: Instance) -> Option<Vec<(Instance, CallWords)>> {
        let cycle = self.cycle(start)?;
        let call = |instance| self.entry(instance).call.each_ref().map(|word| word.load(SeqCst));
        let mut calls: Vec<_> = cycle.iter().map(|&(member, _)| (member, call(member))).collect();
        calls.sort_by_key(|&(member, _)| member);
        (self.cycle(start)? == cycle).then_some(calls)
    }

    fn cycle(&self, start: Instance) -> Option<Vec<(Instance, Sleep)>> {
        let (mut cycle, mut member) = (Vec::new(), start);
        while cycle.len() < self.instances.len() {
            let sleep = Sleep(self.entry(member).sleep.load(SeqCst));
            cycle.push((member, sleep));
            let peer = sleep.entry().map(|entry| Instance(self.instances.start + entry));
            member =
                peer.filter(|&peer| self.entry(peer).wakeups.load(SeqCst) == sleep.wakeups())?;
            if member == start {
                return Some(cycle);
            }
        }
        None
    }

    /// Publishes that `instance` has left the job, and wakes all sleepers.
    pub fn mark_gone(&self, instance: Instance) {
        if self.entry(instance).is_gone.swap(1, SeqCst) == 0 {
            self.wake_all();
        }
    }

    /// Gives the entry of a dead process to its replacement. No call may use the table any more.
    pub(crate) fn reset(&self, instance: Instance) {
        let entry = self.entry(instance);
        entry.is_gone.store(0, SeqCst);
        entry.failure.set("");
        entry.counters.reset();
    }

    /// Whether `instance` has left the job.
    #[inline]
    pub fn is_gone(&self, instance: Instance) -> bool {
        self.entry(instance).is_gone.load(SeqCst) != 0
    }

    /// Publishes why `instance` cannot go on. Only that instance calls this, and only once.
    pub fn mark_failed(&self, instance: Instance, failure: &InstanceFailure) {
        let entry = self.entry(instance);
        entry.lost_peer.store(failure.culprit.map_or(NOBODY, |peer| peer.0 as u32), Relaxed);
        entry.failure.set(&failure.message);
        self.wake_all();
    }

    /// The failure that `instance` has published.
    pub fn failure(&self, instance: Instance) -> Option<InstanceFailure> {
        let entry = self.entry(instance);
        let message = entry.failure.get()?;
        let culprit = Some(entry.lost_peer.load(Relaxed)).filter(|&peer| peer != NOBODY);
        Some(InstanceFailure { culprit: culprit.map(|peer| Instance(peer as usize)), message })
    }
}
