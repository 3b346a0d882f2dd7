//! An instance's counters in shared memory, which its agent and its peers read.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU32, AtomicU64};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::phases::{Phase, PhaseClock, PhaseTimes};
use crate::trace::{Activity, Trace};

/// Text with one writer. A reader that races with a change may see a mix of old and new.
#[repr(C)]
pub struct SharedText<const BYTES: usize> {
    len: AtomicU32,
    bytes: [AtomicU8; BYTES],
}

impl<const BYTES: usize> SharedText<BYTES> {
    /// Replaces the text, cutting it to the capacity.
    #[inline]
    pub fn set(&self, text: &str) {
        self.bytes.iter().zip(text.bytes()).for_each(|(place, byte)| place.store(byte, Relaxed));
        self.len.store(text.len().min(BYTES) as u32, SeqCst);
    }

    /// The text, or `None` if it is empty.
    pub fn get(&self) -> Option<String> {
        let len = Some(self.len.load(SeqCst) as usize).filter(|&len| len > 0)?;
        let bytes: Vec<_> = self.bytes.iter().take(len).map(|byte| byte.load(Relaxed)).collect();
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// An instance's progress. It has its own cache lines, since the instance writes it in every call.
#[repr(C, align(128))]
pub struct Counters {
    calls: AtomicU64,
    step: AtomicU64,
    steps_made: AtomicU64,
    /// If the program counts its steps itself, the one that it is in. Otherwise 0.
    open_step: AtomicU64,
    waiting_nanos: AtomicU64,
    loading_nanos: AtomicU64,
    phases: PhaseClock,
    can_stop: AtomicU32,
    saves_begun: AtomicU32,
    saves_ended: AtomicU32,
    /// The signal that the agent has held back to ask for a last step and a save, or 0.
    stop_request: AtomicI32,
    /// The signal for which the instance has saved and stopped, or 0.
    stopped_by: AtomicI32,
    /// A [`GroupNews`].
    news: AtomicU32,
    /// The call in which the instance has been waiting for some time.
    pub waits_in: SharedText<508>,
    /// The instances that it waits for there.
    pub waits_for: SharedText<124>,
    /// The source line of a call that did not match.
    pub site: SharedText<252>,
    /// What `podrun profile` records.
    pub trace: Trace,
}

/// What the agent tells an instance about its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GroupNews {
    /// Nothing has happened.
    None,
    /// The replacements are ready for the state.
    Ready,
    /// A host is lost or an instance hangs, for which a call would otherwise go on waiting.
    Interrupt,
}

/// A snapshot of [`Counters`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct InstanceStatus {
    /// The collective calls that the instance has begun.
    pub calls: u64,
    /// The steps completed, including those before a resume.
    pub step: u64,
    /// The steps that this process has made.
    pub steps_made: u64,
    /// The time since the instance joined.
    pub elapsed: Duration,
    /// The part of `elapsed` in which it waited for peers.
    pub waiting: Duration,
    /// The part of `elapsed` in which it waited for data.
    pub loading: Duration,
    /// Where its time has gone, once it has begun a step.
    pub phases: Option<PhaseTimes>,
    /// Once it has left: the time that `phases` leaves out at its end.
    pub exiting: Duration,
    /// Whether it would save and stop if it were asked to.
    pub can_stop: bool,
    /// The checkpoints that it has begun to write.
    pub saves_begun: u32,
    /// The checkpoints that it has finished or failed to write.
    pub saves_ended: u32,
    /// Whether the program that joined has ended.
    pub has_left: bool,
    /// The signal for which it has saved and stopped.
    pub stopped_by: Option<i32>,
    /// The call in which it waits now, and the list of the instances that have not come.
    pub wait: Option<(String, String)>,
}

impl InstanceStatus {
    /// The MPI call that waits for all instances, and does not notice one that has exited.
    pub const MPI_START: &str = "MPI_Init";
}

/// Only the instance writes its counters, so a load and a store do, without an atomic add.
#[inline]
fn add(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

impl Counters {
    /// Counts one collective call.
    #[inline]
    pub fn count_call(&self) {
        add(&self.calls, 1);
    }

    /// Adds to the time in which the instance waited for peers.
    #[inline]
    pub fn count_waiting(&self, time: Duration) {
        add(&self.waiting_nanos, time.as_nanos() as u64);
    }

    /// Adds to the time in which the instance waited for data.
    #[inline]
    pub fn count_loading(&self, time: Duration) {
        self.loading_nanos.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    /// Returns the phase that has ended. Only the thread that runs the training loop calls it.
    pub fn enter(&self, phase: Phase) -> Phase {
        let before = self.phases.enter(phase, self.waiting_nanos.load(Relaxed));
        self.trace.add(Activity::Phase(self.phases.phase()));
        before
    }

    /// Begins a recording at `time`, with the phase that is open.
    pub fn begin_trace(&self, time: u64) {
        self.trace.begin(time);
        self.trace.add(Activity::Phase(self.phases.phase()));
    }

    /// Counts a sum of gradients as a step. A step that the program counts may have several.
    #[inline]
    pub fn count_step(&self) {
        let open = self.open_step.load(Relaxed);
        if open == 0 || self.step() < open {
            self.trace.add(Activity::Step(self.step() + 1));
            add(&self.step, 1);
            add(&self.steps_made, 1);
        }
    }

    /// The steps completed, including those before a resume.
    #[inline]
    pub fn step(&self) -> u64 {
        self.step.load(Relaxed)
    }

    /// Replaces the step counts with the program's own.
    pub fn set_step(&self, step: u64, steps_made: u64) {
        if step != self.step() {
            self.trace.add(Activity::Step(step));
        }
        self.step.store(step, Relaxed);
        self.steps_made.store(steps_made, Relaxed);
        self.open_step.store(if steps_made == 0 { 0 } else { step + 1 }, Relaxed);
    }

    /// Publishes whether the instance acts on [`stop_request`](Self::stop_request).
    pub fn set_can_stop(&self, can_stop: bool) {
        self.can_stop.store(can_stop.into(), SeqCst);
        self.open_step.store(0, Relaxed);
    }

    /// Returns what [`set_can_stop`](Self::set_can_stop) has published.
    pub fn can_stop(&self) -> bool {
        self.can_stop.load(SeqCst) != 0
    }

    /// Marks a save as begun. Until it ends, the agent spares the instance if a peer dies.
    pub fn begin_save(&self) {
        self.saves_begun.fetch_add(1, SeqCst);
    }

    /// Marks a save as finished or failed.
    pub fn end_save(&self) {
        self.saves_ended.fetch_add(1, SeqCst);
    }

    /// Asks the instance for a last step and a save, instead of sending it `signal`.
    pub fn request_stop(&self, signal: i32) {
        self.stop_request.store(signal, SeqCst);
    }

    /// The signal of a pending [`request_stop`](Self::request_stop), or 0.
    #[inline]
    pub fn stop_request(&self) -> i32 {
        self.stop_request.load(Relaxed)
    }

    /// Publishes that the current step is saved and is the last. A `signal` of 0 clears that.
    pub fn set_stopped_by(&self, signal: i32) {
        self.stopped_by.store(signal, SeqCst);
    }

    /// Replaces the news.
    pub fn tell(&self, news: GroupNews) {
        self.news.store(news as u32, SeqCst);
    }

    /// Whether that is the news.
    pub fn was_told(&self, news: GroupNews) -> bool {
        self.news.load(Relaxed) == news as u32
    }

    /// Clears what a dead process has left, for its replacement.
    pub(crate) fn reset(&self) {
        let Self { calls, step, steps_made, waiting_nanos, loading_nanos, .. } = self;
        [calls, step, steps_made, waiting_nanos, loading_nanos]
            .iter()
            .for_each(|it| it.store(0, SeqCst));
        let Self { can_stop, saves_begun, saves_ended, news, .. } = self;
        [can_stop, saves_begun, saves_ended, news].iter().for_each(|it| it.store(0, SeqCst));
        self.phases.reset();
        self.request_stop(0);
        self.waits_in.set("");
    }

    pub(crate) fn read(&self, elapsed: Duration, has_left: bool) -> InstanceStatus {
        InstanceStatus {
            calls: self.calls.load(Relaxed),
            step: self.step(),
            steps_made: self.steps_made.load(Relaxed),
            elapsed,
            waiting: Duration::from_nanos(self.waiting_nanos.load(Relaxed)),
            loading: Duration::from_nanos(self.loading_nanos.load(Relaxed)),
            phases: self.phases.read(self.waiting_nanos.load(Relaxed), has_left),
            exiting: if has_left { self.phases.open_time() } else { Duration::ZERO },
            can_stop: self.can_stop() && !has_left,
            saves_begun: self.saves_begun.load(SeqCst),
            saves_ended: self.saves_ended.load(SeqCst),
            has_left,
            stopped_by: Some(self.stopped_by.load(SeqCst)).filter(|&signal| signal != 0),
            wait: self.waits_in.get().zip(self.waits_for.get()).filter(|_| !has_left),
        }
    }
}
