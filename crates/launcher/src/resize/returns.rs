//! Decides when a job tries the hosts that it does without. Pure.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// After hosts were taken on, the next try waits for at least this many times what that has cost.
const COST_FACTOR: u32 = 20;
/// The wait grows no further for hosts that come and go, and is forgotten after so long a calm.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(crate) struct Returns {
    /// The time from one try to the next.
    pause: Duration,
    /// The time from a start without some hosts to the first try.
    hold: Duration,
    last_return: Option<Instant>,
    next_try: Option<Instant>,
}

impl Returns {
    /// An attempt begins.
    pub fn note_start(&mut self, now: Instant) {
        if self.last_return.is_none_or(|then| now > then + self.hold + LONGEST_HOLD) {
            self.hold = FIRST_PAUSE;
        }
        (self.pause, self.next_try) = (FIRST_PAUSE, Some(now + self.hold));
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.next_try.is_some_and(|time| time <= now)
    }

    /// A try has led to nothing.
    pub fn note_miss(&mut self, now: Instant) {
        self.next_try = self.next_try.max(Some(now + self.pause));
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
    }

    /// The job has paused for `cost` to take hosts on, whether that has worked or not.
    pub fn note_return(&mut self, now: Instant, cost: Duration) {
        self.hold = LONGEST_HOLD.min(4 * self.hold).max(COST_FACTOR * cost);
        self.last_return = Some(now);
        self.note_start(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// Moves `now` to the next try, and returns the seconds that this took.
    fn wait(returns: &Returns, now: &mut Instant) -> u32 {
        let secs = (0..).find(|&secs| returns.is_due(*now + secs * SECOND)).unwrap();
        *now += secs * SECOND;
        secs
    }

    #[test]
    fn a_host_that_stays_away_is_tried_less_and_less_often() {
        let (mut returns, mut now) = (Returns::default(), Instant::now());
        returns.note_start(now);
        let waits = [(); 7].map(|()| (wait(&returns, &mut now), returns.note_miss(now)).0);
        assert_eq!(waits, [5, 5, 10, 20, 40, 60, 60]);
    }

    #[test]
    fn a_host_that_comes_and_goes_waits_longer_each_time_until_there_was_a_calm() {
        let (mut returns, mut now) = (Returns::default(), Instant::now());
        let waits = [0, 10, 1, 1, 1, 1000, 0].map(|cost| {
            returns.note_start(now);
            (wait(&returns, &mut now), returns.note_return(now, cost * SECOND)).0
        });
        assert_eq!(waits, [5, 20, 200, 800, 3200, 3600, 20_000]);
        now += 3 * LONGEST_HOLD;
        returns.note_start(now);
        assert_eq!(wait(&returns, &mut now), 5);
    }
}
