//! What an instance does, event by event, while `podrun profile` asks for that.
//!
//! The instance's threads append to a buffer in shared memory, which its agent starts and reads. So
//! it needs no thread in the instance, and works on one that hangs. Unused pages take no memory.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use serde::{Deserialize, Serialize};

use crate::phases::{Phase, now};
use crate::status_table::CallWords;

/// A recording ends when it has this many events.
pub const MAX_TRACE_EVENTS: usize = 1 << 16;

/// What has happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// The count of steps has reached this number.
    Step(u64),
    /// The training loop is in this phase.
    Phase(Phase),
    /// A collective, a send or a receive.
    Call(CallWords),
    /// A wait for other instances.
    Wait,
    /// The adding up of the host's gradients that are complete.
    Combine,
    /// A frame has left for this instance, on another host, with this many bytes.
    Sent(u64, u64),
    /// One has come from it.
    Received(u64, u64),
}

impl Activity {
    fn encode(self) -> [u64; 4] {
        match self {
            Self::Step(step) => [0, step, 0, 0],
            Self::Phase(phase) => [1, phase as u64, 0, 0],
            Self::Call([head, len, argument]) => [2, head, len, argument],
            Self::Wait => [3, 0, 0, 0],
            Self::Combine => [4, 0, 0, 0],
            Self::Sent(peer, bytes) => [5, peer, bytes, 0],
            Self::Received(peer, bytes) => [6, peer, bytes, 0],
        }
    }

    fn decode([kind, first, second, third]: [u64; 4]) -> Option<Self> {
        Some(match kind {
            0 => Self::Step(first),
            1 => Self::Phase(*Phase::ALL.get(first as usize)?),
            2 => Self::Call([first, second, third]),
            3 => Self::Wait,
            4 => Self::Combine,
            5 => Self::Sent(first, second),
            6 => Self::Received(first, second),
            _ => return None,
        })
    }
}

/// Its times are nanoseconds of the host's monotonic clock. They are equal for a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct TraceEvent {
    pub activity: Activity,
    pub start: u64,
    pub end: u64,
}

#[repr(C)]
struct Slot {
    /// The recording to which the rest belongs. It is written last.
    recording: AtomicU64,
    times: [AtomicU64; 2],
    activity: [AtomicU64; 4],
}

/// One instance's events.
#[repr(C)]
pub struct Trace {
    /// The start of the recording that is on, which also tells it from earlier ones, or 0.
    recording: AtomicU64,
    len: AtomicUsize,
    slots: [Slot; MAX_TRACE_EVENTS],
}

impl Trace {
    /// The start for [`add_since`](Self::add_since), if a recording is on.
    #[inline]
    pub fn start(&self) -> Option<u64> {
        (self.recording.load(Relaxed) != 0).then(now)
    }

    /// Adds a moment, if a recording is on.
    #[inline]
    pub fn add(&self, activity: Activity) {
        self.start().inspect(|&time| self.push(activity, [time; 2]));
    }

    /// Adds what has lasted from `start` until now.
    #[inline]
    pub fn add_since(&self, start: Option<u64>, activity: Activity) {
        start.inspect(|&start| self.push(activity, [start, now()]));
    }

    #[cold]
    fn push(&self, activity: Activity, times: [u64; 2]) {
        let recording = self.recording.load(Acquire);
        let Some(slot) = self.slots.get(self.len.fetch_add(1, Relaxed)) else {
            return self.recording.store(0, Relaxed);
        };
        let words = slot.times.iter().zip(times).chain(slot.activity.iter().zip(activity.encode()));
        words.for_each(|(place, word)| place.store(word, Relaxed));
        slot.recording.store(recording, Release);
    }

    pub(crate) fn begin(&self, time: u64) {
        self.len.store(0, Relaxed);
        self.recording.store(time, Release);
    }

    /// Whether it has ended for lack of room.
    pub fn is_full(&self) -> bool {
        self.len.load(Relaxed) > MAX_TRACE_EVENTS
    }

    /// Ends the recording that began at `time`, and returns its events.
    pub fn end(&self, time: u64) -> Vec<TraceEvent> {
        self.recording.store(0, Relaxed);
        let read = |slot: &Slot| {
            (slot.recording.load(Acquire) == time).then_some(())?;
            let [start, end] = slot.times.each_ref().map(|word| word.load(Relaxed));
            let activity = Activity::decode(slot.activity.each_ref().map(|it| it.load(Relaxed)))?;
            Some(TraceEvent { activity, start, end })
        };
        self.slots.iter().take(self.len.load(Relaxed)).filter_map(read).collect()
    }
}
