//! What an instance shows of itself on the board, for its agent and for its peers' messages.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Text with one writer. A reader that races with a change may see a mix of old and new.
#[repr(C)]
pub(crate) struct Note<const BYTES: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> Note<BYTES> {
    pub fn set(&self, text: &str) {
        self.bytes.iter().zip(text.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        self.len.store(text.len().min(BYTES) as u32, SeqCst);
    }

    pub fn get(&self) -> Option<String> {
        let len = Some(self.len.load(SeqCst) as usize).filter(|&len| len > 0)?;
        let bytes: Vec<_> = self.bytes.iter().take(len).map(|byte| byte.load(Relaxed)).collect();
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// On cache lines of their own, since the instance writes them in every call.
#[repr(C, align(128))]
pub struct Gauges {
    calls: AtomicU64,
    step: AtomicU64,
    steps_made: AtomicU64,
    waiting_nanos: AtomicU64,
    loading_nanos: AtomicU64,
    can_stop: AtomicU32,
    saves_begun: AtomicU32,
    saves_ended: AtomicU32,
    /// The signal in whose place the agent asks for a last step, or 0.
    stop_request: AtomicI32,
    /// The signal for which the instance has saved and stopped, or 0.
    stopped_by: AtomicI32,
    /// The call in which it has waited for some time, and whom for.
    pub(crate) waits_in: Note<508>,
    pub(crate) waits_for: Note<124>,
    /// The source line of a call that did not match.
    pub(crate) site: Note<252>,
}

/// A reading of [`Gauges`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    /// Collective calls that it has begun.
    pub calls: u64,
    /// The steps behind it, those before a resume included.
    pub step: u64,
    /// The steps that this process has made.
    pub steps_made: u64,
    /// Time since it joined.
    pub elapsed: Duration,
    /// Of that, time in which it waited for peers.
    pub waiting: Duration,
    /// And time in which it waited for data.
    pub loading: Duration,
    /// Whether it would save and stop if it were asked to.
    pub can_stop: bool,
    /// The checkpoints that it has begun to write.
    pub saves_begun: u32,
    /// Those of them that are whole, or have failed.
    pub saves_ended: u32,
    /// Whether the program that joined has ended.
    pub has_left: bool,
    /// The signal for which it has saved and stopped.
    pub stopped_by: Option<i32>,
    /// The call in which it waits now, and the list of the instances that have not come.
    pub wait: Option<(String, String)>,
}

impl Standing {
    /// The call that waits for all instances, and does not notice one that has exited.
    pub const MPI_START: &str = "MPI_Init";
}

/// Only the instance writes its counters, so a plain store will do.
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Gauges {
    pub(crate) fn count_call(&self) {
        add(&self.calls, 1);
    }

    pub(crate) fn count_waiting(&self, time: Duration) {
        add(&self.waiting_nanos, time.as_nanos() as u64);
    }

    /// Adds to the time in which the instance waited for data.
    pub fn count_loading(&self, time: Duration) {
        self.loading_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Counts one training step.
    pub fn count_step(&self) {
        add(&self.step, 1);
        add(&self.steps_made, 1);
    }

    /// The steps behind the instance.
    pub fn step(&self) -> u64 {
        self.step.load(Relaxed)
    }

    /// Puts the program's own count in the place of ours.
    pub fn set_step(&self, step: u64, steps_made: u64) {
        self.step.store(step, Relaxed);
        self.steps_made.store(steps_made, Relaxed);
    }

    /// Says whether the instance heeds [`stop_request`](Self::stop_request).
    pub fn set_can_stop(&self, can_stop: bool) {
        self.can_stop.store(can_stop.into(), SeqCst);
    }

    /// Until [`end_save`](Self::end_save), a peer's death does not end the instance.
    pub fn begin_save(&self) {
        self.saves_begun.fetch_add(1, SeqCst);
    }

    /// Says that a save has ended, well or badly.
    pub fn end_save(&self) {
        self.saves_ended.fetch_add(1, SeqCst);
    }

    /// Asks for a last step and a save, in the place of `signal`.
    pub fn request_stop(&self, signal: i32) {
        self.stop_request.store(signal, SeqCst);
    }

    /// The signal of that request, or 0.
    pub fn stop_request(&self) -> i32 {
        self.stop_request.load(Relaxed)
    }

    /// Says that the present step is saved, and is the last. 0 takes that back.
    pub fn set_stopped_by(&self, signal: i32) {
        self.stopped_by.store(signal, SeqCst);
    }

    pub(crate) fn read(&self, elapsed: Duration) -> Standing {
        Standing {
            calls: self.calls.load(Relaxed),
            step: self.step(),
            steps_made: self.steps_made.load(Relaxed),
            elapsed,
            waiting: Duration::from_nanos(self.waiting_nanos.load(Relaxed)),
            loading: Duration::from_nanos(self.loading_nanos.load(Relaxed)),
            can_stop: self.can_stop.load(SeqCst) != 0,
            saves_begun: self.saves_begun.load(SeqCst),
            saves_ended: self.saves_ended.load(SeqCst),
            has_left: false,
            stopped_by: Some(self.stopped_by.load(SeqCst)).filter(|&signal| signal != 0),
            wait: self.waits_in.get().zip(self.waits_for.get()),
        }
    }
}
