//! Decides whether a waiter yields its core before it sleeps.
//!
//! Among peers a yield is much cheaper than a sleep and its wake-up. But if an unrelated busy
//! process shares the core, a yield gives away a whole time slice, while a sleeper gets the core
//! back as soon as it is woken. So after slow yields, exponentially more waits skip yielding.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

/// How long a wait goes on yielding. A single yield that takes this long counts as slow.
const LIMIT: Duration = Duration::from_micros(500);
const MAX_PENALTY: u32 = 1024;

/// Only the holder of the instance's `CallGuard` uses this.
#[derive(Default)]
pub(super) struct Yielding {
    /// How many waits skip yielding after the next slow yield.
    penalty: AtomicU32,
    waits_to_skip: AtomicU32,
}

impl Yielding {
    /// Yields until `is_done`, or for a short while and `more_time`, or not at all.
    pub fn until(&self, more_time: Duration, mut is_done: impl FnMut() -> bool) {
        if let Some(left) = self.waits_to_skip.load(Relaxed).checked_sub(1) {
            return self.waits_to_skip.store(left, Relaxed);
        }
        let (start, penalty) = (Instant::now(), self.penalty.load(Relaxed));
        let mut waited = Duration::ZERO;
        while waited < LIMIT + more_time && !is_done() {
            thread::yield_now();
            let before = std::mem::replace(&mut waited, start.elapsed());
            if waited - before > LIMIT {
                self.waits_to_skip.store(penalty, Relaxed);
                return self.penalty.store((4 * penalty + 4).min(MAX_PENALTY), Relaxed);
            }
        }
        self.penalty.store(penalty - penalty.div_ceil(8), Relaxed);
    }
}
