//! Where each instance of a host stands: asleep, failed or gone. Instances and their agent read it.
//!
//! Each instance has a *bell*, a futex on which those sleep who wait for it. It rings the bell
//! after it has posted something, but only if someone sleeps, so busy instances make no system
//! call. Only the first sleeper writes to it, so a straggler's line is not fought over.
#![allow(unsafe_code, reason = "marks a seat as safe to share")]

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use podrun_layout::Instance;
use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::sched_getcpu;

use super::gauges::{Gauges, Note};
use super::mapping::{Atomic, Mapping};
use crate::call::Call;
use crate::error::Error;

/// How long a sleep lasts before the sleeper looks for a deadlock.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const NOBODY: u32 = u32::MAX;
/// The lowest bit of a bell. To add it once more clears it, and counts a ring.
const IS_AWAITED: u32 = 1;

#[repr(C, align(128))]
struct Seat {
    rings: AtomicU32,
    is_gone: AtomicU32,
    lost_peer: AtomicU32,
    naps: AtomicU32,
    /// Where it last waited, plus 1.
    core: AtomicU32,
    /// A [`Sleep`], or 0 while it is awake.
    sleep: AtomicU64,
    /// The call in which it last slept.
    call: [AtomicU64; 3],
    failure: Note<1988>,
    gauges: Gauges,
}

// SAFETY: all its fields consist of atomic integers.
unsafe impl Atomic for Seat {}

/// One sleep in one word: for which seat (plus 1), which nap it is, and that peer's count of rings.
#[derive(Clone, Copy, PartialEq)]
struct Sleep(u64);

impl Sleep {
    fn new(seat: usize, nap: u32, rings: u32) -> Self {
        Self((seat as u64 + 1) << 48 | u64::from(nap as u16) << 32 | u64::from(rings))
    }

    fn seat(self) -> Option<usize> {
        ((self.0 >> 48) as usize).checked_sub(1)
    }

    fn rings(self) -> u32 {
        self.0 as u32
    }
}

pub(crate) struct Board {
    mapping: Mapping,
    instances: Range<usize>,
}

impl Board {
    pub fn bytes(instances: usize) -> usize {
        instances * size_of::<Seat>()
    }

    pub fn map(segment: &OwnedFd, instances: Range<usize>) -> io::Result<Self> {
        Ok(Self { mapping: Mapping::new(segment, Self::bytes(instances.len()))?, instances })
    }

    fn seat(&self, instance: Instance) -> &Seat {
        &self.mapping.atomics(0, self.instances.len())[instance.0 - self.instances.start]
    }

    pub fn gauges(&self, instance: Instance) -> &Gauges {
        &self.seat(instance).gauges
    }

    /// Notes the core that `instance`, which is this one, runs on.
    pub fn note_core(&self, instance: Instance) {
        let (noted, core) = (&self.seat(instance).core, sched_getcpu() as u32 + 1);
        if noted.load(Relaxed) != core {
            noted.store(core, Relaxed);
        }
    }

    /// Whether the two last waited on different cores.
    pub fn are_apart(&self, one: Instance, other: Instance) -> bool {
        let [one, other] = [one, other].map(|instance| self.seat(instance).core.load(Relaxed));
        one != other && one != 0 && other != 0
    }

    /// Wakes those who wait for `instance`.
    pub fn ring(&self, instance: Instance) {
        let seat = self.seat(instance);
        // Pairs with the fence in `sleep`: we see the sleeper, or it sees what we posted.
        fence(SeqCst);
        let rung = |rings: u32| (rings & IS_AWAITED != 0).then(|| rings.wrapping_add(IS_AWAITED));
        if seat.rings.fetch_update(SeqCst, Relaxed, rung).is_ok() {
            // It fails only on a bad address.
            let _ = futex::wake(&seat.rings, Flags::empty(), i32::MAX as u32);
        }
    }

    fn ring_all(&self) {
        self.instances.clone().for_each(|instance| self.ring(Instance(instance)));
    }

    /// Sleeps until `peer` rings or a nap has passed, unless `has_news`. Returns the instances of a
    /// deadlock, with their calls, if this sleep is part of one.
    pub fn sleep(
        &self,
        (instance, call): (Instance, Call),
        peer: Instance,
        has_news: impl FnOnce() -> bool,
    ) -> Option<Vec<(Instance, Call)>> {
        let (own, theirs) = (self.seat(instance), self.seat(peer));
        let awaited = |rings: u32| (rings & IS_AWAITED == 0).then_some(rings | IS_AWAITED);
        let (Ok(rings) | Err(rings)) = theirs.rings.fetch_update(SeqCst, SeqCst, awaited);
        let rings = rings | IS_AWAITED;
        fence(SeqCst);
        let mut deadlock = None;
        if !has_news() {
            own.call.iter().zip(call.0).for_each(|(word, value)| word.store(value, Relaxed));
            let nap = own.naps.fetch_add(1, Relaxed);
            own.sleep.store(Sleep::new(peer.0 - self.instances.start, nap, rings).0, SeqCst);
            let woken = futex::wait(&theirs.rings, Flags::empty(), rings, Some(&NAP));
            if woken == Err(rustix::io::Errno::TIMEDOUT) {
                deadlock = self.deadlock(instance);
            }
            own.sleep.store(0, SeqCst);
        }
        deadlock
    }

    /// An instance rings before it sleeps. So if, at one moment, each of a circle sleeps on the
    /// next and that one has not rung since, none has what it waits for, and none ever will.
    /// Reading the same circle twice proves that there was such a moment.
    fn deadlock(&self, start: Instance) -> Option<Vec<(Instance, Call)>> {
        let circle = self.circle(start)?;
        let call =
            |instance| Call(self.seat(instance).call.each_ref().map(|word| word.load(SeqCst)));
        let mut calls: Vec<_> = circle.iter().map(|&(member, _)| (member, call(member))).collect();
        calls.sort_by_key(|&(member, _)| member);
        (self.circle(start)? == circle).then_some(calls)
    }

    fn circle(&self, start: Instance) -> Option<Vec<(Instance, Sleep)>> {
        let (mut circle, mut member) = (Vec::new(), start);
        while circle.len() < self.instances.len() {
            let sleep = Sleep(self.seat(member).sleep.load(SeqCst));
            circle.push((member, sleep));
            let peer = sleep.seat().map(|seat| Instance(self.instances.start + seat));
            member = peer.filter(|&peer| self.seat(peer).rings.load(SeqCst) == sleep.rings())?;
            if member == start {
                return Some(circle);
            }
        }
        None
    }

    pub fn mark_gone(&self, instance: Instance) {
        if self.seat(instance).is_gone.swap(1, SeqCst) == 0 {
            self.ring_all();
        }
    }

    pub fn is_gone(&self, instance: Instance) -> bool {
        self.seat(instance).is_gone.load(SeqCst) != 0
    }

    /// Tells all why `instance` cannot go on. It does so once, itself.
    pub fn mark_failed(&self, instance: Instance, error: &Error) {
        let seat = self.seat(instance);
        seat.lost_peer.store(error.culprit(instance).map_or(NOBODY, |peer| peer.0 as u32), Relaxed);
        seat.failure.set(&error.to_string());
        self.ring_all();
    }

    /// The failure of `instance`, as it affects the others.
    pub fn failure(&self, instance: Instance) -> Option<Error> {
        let seat = self.seat(instance);
        let message = seat.failure.get()?;
        let culprit = Some(seat.lost_peer.load(Relaxed)).filter(|&peer| peer != NOBODY);
        Some(Error::heard(culprit.map(|peer| Instance(peer as usize)), message))
    }
}
