//! Decides whether a failed job starts again, and when. Pure.

use std::time::Duration;

use super::failure::FailurePoint;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(crate) struct Restarts {
    pub allowed: usize,
    pub made: usize,
    failures: Vec<FailurePoint>,
    /// The backoff. It doubles with each failure that comes at no later step than those before it.
    pause: Duration,
}

impl Restarts {
    pub fn new(allowed: usize) -> Self {
        Self { allowed, made: 0, failures: Vec::new(), pause: Duration::ZERO }
    }

    /// Undoes the count of the last restart.
    pub fn take_back(&mut self) {
        self.made -= 1;
    }

    /// Returns the pause before the next attempt. Otherwise why there is none, if that needs
    /// saying.
    pub fn after(&mut self, at: Option<FailurePoint>) -> Result<Duration, Option<String>> {
        if self.made == self.allowed {
            return Err(match self.made {
                0 => None,
                1 => Some("the one restart is used up".into()),
                made => Some(format!("all {made} restarts are used up")),
            });
        }
        let furthest = self.failures.iter().map(|earlier| earlier.step).max();
        if let Some(at @ FailurePoint { step, .. }) = at {
            // A program that counts no steps is always at 0, however far it gets.
            if step > 0 && at.symptom.is_some() && self.failures.contains(&at) {
                return Err(Some(format!("it failed in the same way twice after step {step}")));
            }
            if Some(step) > furthest {
                self.pause = Duration::ZERO;
            }
            self.failures.push(at);
        }
        self.made += 1;
        self.pause = (2 * self.pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        Ok(self.pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decisions<const N: usize>(failures: [Option<(u64, &str)>; N]) -> [Result<u128, String>; N] {
        let mut restarts = Restarts::new(4);
        failures.map(|at| {
            let at = at.map(|(step, how)| FailurePoint { step, symptom: Some(how.into()) });
            let decision = restarts.after(at);
            decision.map(|pause| pause.as_millis()).map_err(Option::unwrap_or_default)
        })
    }

    #[test]
    fn pauses_double_until_the_restarts_are_used_up() {
        let used_up = Err("all 4 restarts are used up".into());
        assert_eq!(decisions([None; 5]), [Ok(250), Ok(500), Ok(1000), Ok(2000), used_up]);
    }

    #[test]
    fn progress_shortens_the_pause_and_a_repeat_ends_it() {
        let twice = Err("it failed in the same way twice after step 5".into());
        assert_eq!(
            decisions([Some((5, "a")), Some((5, "b")), Some((9, "a")), Some((5, "a"))]),
            [Ok(250), Ok(500), Ok(250), twice]
        );
    }
}
