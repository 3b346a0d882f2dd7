//! Splits an instance's time into the phases of its steps. A switch costs one look at the clock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// What an instance's training loop is doing. Its waits for peers are taken out of any phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// Before the first step's [`Compute`](Self::Compute), which alone ends it.
    StartUp,
    /// Waiting for a batch.
    Data,
    /// The forward and backward passes.
    Compute,
    /// From their end until the gradients are summed and divided.
    Communication,
    /// From there until the next batch, or the step's count.
    Optimizer,
    /// The part of a save that holds the loop up.
    Saving,
    /// All else, such as evaluation.
    Other,
}

impl Phase {
    /// Each is at the index of its number.
    pub const ALL: [Self; 7] = [
        Self::StartUp,
        Self::Data,
        Self::Compute,
        Self::Communication,
        Self::Optimizer,
        Self::Saving,
        Self::Other,
    ];
}

/// The time since the first step began: data, compute, communication, waiting, optimizer, saving,
/// and other.
pub type PhaseTimes = [Duration; 7];

/// It has one writer. A reader that races with a switch may be off by one phase's last stretch.
#[repr(C)]
pub(crate) struct PhaseClock {
    phase: AtomicUsize,
    /// The time of the last switch, and the instance's total of waits then.
    since: [AtomicU64; 2],
    /// By phase. The place of `StartUp` has the waits.
    nanos: [AtomicU64; 7],
}

/// This clock is the same in all processes of a host.
pub fn now() -> u64 {
    Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default().as_nanos() as u64
}

impl PhaseClock {
    pub fn phase(&self) -> Phase {
        Phase::ALL[self.phase.load(Relaxed) % Phase::ALL.len()]
    }

    /// Returns the waits since the last switch, and the rest of that time.
    fn open_stretch(&self, now: u64, waited: u64) -> [u64; 2] {
        let [since, waited_before] = self.since.each_ref().map(|one| one.load(Relaxed));
        let whole = now.saturating_sub(since);
        let waits = waited.saturating_sub(waited_before).min(whole);
        [waits, whole - waits]
    }

    /// Returns the phase that has ended.
    pub fn enter(&self, phase: Phase, waited: u64) -> Phase {
        let before = self.phase();
        if phase == Phase::StartUp || (before == Phase::StartUp && phase != Phase::Compute) {
            return before;
        }
        let now = now();
        if before != Phase::StartUp {
            let places = [&self.nanos[0], &self.nanos[before as usize]];
            places
                .into_iter()
                .zip(self.open_stretch(now, waited))
                .for_each(|(sum, more)| _ = sum.fetch_add(more, Relaxed));
        }
        self.since.iter().zip([now, waited]).for_each(|(place, value)| place.store(value, Relaxed));
        self.phase.store(phase as usize, Relaxed);
        before
    }

    pub fn reset(&self) {
        self.phase.store(0, Relaxed);
        self.nanos.iter().for_each(|sum| sum.store(0, Relaxed));
    }

    /// The time since the last switch.
    pub fn open_time(&self) -> Duration {
        Duration::from_nanos(now().saturating_sub(self.since[0].load(Relaxed)))
    }

    /// Returns `None` before the first step.
    pub fn read(&self, waited: u64, has_left: bool) -> Option<PhaseTimes> {
        let open = Some(self.phase()).filter(|&phase| phase != Phase::StartUp)?;
        let mut nanos = self.nanos.each_ref().map(|sum| sum.load(Relaxed));
        // The last stretch of a program is its exit, which is no part of a step.
        let [waits, rest] = if has_left { [0; 2] } else { self.open_stretch(now(), waited) };
        nanos[0] += waits;
        nanos[open as usize] += rest;
        let [waiting, data, compute, communication, optimizer, saving, other] = nanos;
        Some(
            [data, compute, communication, waiting, optimizer, saving, other]
                .map(Duration::from_nanos),
        )
    }
}
