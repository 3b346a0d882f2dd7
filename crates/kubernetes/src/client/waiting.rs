//! Waits for pods to run, says what holds them up, and gives up in time.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use humantime::format_duration;
use podrun_console::{self as console, Error};

use super::objects::{Objects, Role, Snapshot};
use super::obstacles::{Obstacle, Prospect};

/// Without `--wait`, the time for which a pod may be blocked, and may be slow.
const BLOCKED_TIMEOUT: Duration = Duration::from_secs(30);
const SLOW_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// A shorter wait is not mentioned, and needs no look at events.
const NOTABLE: Duration = Duration::from_secs(2);
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub(crate) fn start_timeout(wait: Option<Duration>) -> Duration {
    SLOW_TIMEOUT.max(wait.unwrap_or_default())
}

pub(crate) struct Wait<'a> {
    objects: &'a Objects,
    start: Instant,
    blocked_timeout: Duration,
    blocked_since: Option<Instant>,
    last_answer: Instant,
    told: HashSet<String>,
}

impl<'a> Wait<'a> {
    pub fn new(objects: &'a Objects) -> Self {
        let (start, blocked_timeout) = (Instant::now(), objects.wait.unwrap_or(BLOCKED_TIMEOUT));
        Self {
            objects,
            start,
            blocked_timeout,
            blocked_since: None,
            last_answer: start,
            told: HashSet::new(),
        }
    }

    /// A job that has run is worth the longest wait, whatever is in the way.
    pub fn for_replacement(objects: &'a Objects) -> Self {
        Self { blocked_timeout: start_timeout(objects.wait), ..Self::new(objects) }
    }

    /// Returns the time until the next look.
    pub fn pause(&self) -> Duration {
        (self.start.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    pub fn is_notable(&self) -> bool {
        self.start.elapsed() >= NOTABLE
    }

    /// Returns `None` while the API server is away, until that has lasted for `timeout`.
    pub fn look(&mut self, timeout: Duration) -> Result<Option<Snapshot>, Error> {
        match self.objects.look() {
            Ok(snapshot) => {
                self.last_answer = Instant::now();
                Ok(Some(snapshot))
            }
            Err(error) if self.last_answer.elapsed() >= timeout => Err(error),
            Err(error) => {
                self.tell(format!(
                    "{}; trying again for {}",
                    error.cause,
                    format_duration(timeout)
                ));
                Ok(None)
            }
        }
    }

    /// Returns whether the pods of all `roles` run. Fails once the worst obstacle has had its time.
    pub fn are_running(&mut self, snapshot: &Snapshot, roles: &[Role]) -> Result<bool, Error> {
        let found =
            roles.iter().rev().filter_map(|&role| Some((role, snapshot.obstacle(role, &[])?.0)));
        let Some((role, obstacle)) = found.max_by_key(|(_, obstacle)| obstacle.prospect) else {
            return Ok(true);
        };
        let better = self.is_notable().then(|| self.objects.obstacle(snapshot, role)).flatten();
        let (obstacle, subject) = (better.unwrap_or(obstacle), self.objects.subject(role));
        let (waited, limit) = self.time_of(&obstacle);
        if waited >= limit {
            let mut error = obstacle.error(&subject);
            if !limit.is_zero() {
                error.details.push(format!("podrun: gave up after {}", format_duration(limit)));
            }
            return Err(error);
        } else if self.is_notable() {
            self.tell(format!(
                "{subject} {}; waiting for up to {}",
                obstacle.what,
                format_duration(limit)
            ));
        }
        Ok(false)
    }

    /// Returns how long such an obstacle has lasted, and how long it may.
    fn time_of(&mut self, obstacle: &Obstacle) -> (Duration, Duration) {
        let since = self.blocked_since.take().unwrap_or_else(Instant::now);
        match obstacle.prospect {
            Prospect::Slow => (self.start.elapsed(), start_timeout(self.objects.wait)),
            Prospect::Blocked => (self.blocked_since.insert(since).elapsed(), self.blocked_timeout),
            Prospect::Hopeless => (Duration::ZERO, Duration::ZERO),
        }
    }

    fn tell(&mut self, line: String) {
        // Many pods have the same obstacle, and a scheduler's counts change all the time.
        if self.told.insert(line.replace(|one: char| one.is_ascii_digit(), "")) {
            console::note(line);
        }
    }
}
