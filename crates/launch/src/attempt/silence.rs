//! Counts how long each host has not answered, and gives up on it after `--host-timeout`.

use std::time::Duration;

use humantime::format_duration;

use super::Attempt;
use crate::Outcome;
use crate::heartbeat::HEARTBEAT;
use crate::supervisor::Event;

/// A silent host ends its own instances at the timeout. We wait this much longer, so that a restart
/// does not meet them.
const MARGIN: Duration = Duration::from_secs(2);
/// A shorter silence is not worth a word.
const NOTABLE: Duration = Duration::from_secs(10);

impl Attempt<'_> {
    /// Call it at each heartbeat. A host that is lost is dealt with first, one in each call.
    pub(super) fn count_silences(&mut self) -> Option<Event> {
        let (live, timeout) = (self.agents.live(), self.job.launch.limits.host_timeout());
        if let Some(&index) = live.iter().find(|&&index| self.silences[index] >= timeout + MARGIN) {
            let cause = format!("{} (--host-timeout)", self.describe_silence(index, timeout));
            self.job.lost[index] = true;
            return self.lose(index, Outcome::failure(1, cause));
        }
        for index in live {
            self.silences[index] += HEARTBEAT;
            if self.silences[index] == NOTABLE && timeout > NOTABLE {
                let (what, limit) =
                    (self.describe_silence(index, NOTABLE), format_duration(timeout));
                self.printer
                    .say(&[format!("podrun: warning: {what}; it is given up after {limit}")]);
            }
        }
        self.agents.beat();
        None
    }

    /// Names the host that has been silent for longest, if that may explain a stall.
    pub(super) fn longest_silence(&self) -> Option<String> {
        let index = self.agents.live().into_iter().max_by_key(|&index| self.silences[index])?;
        let time = self.silences[index];
        (time >= NOTABLE).then(|| self.describe_silence(index, time))
    }

    fn describe_silence(&self, index: usize, time: Duration) -> String {
        let agent = &self.agents.all[index];
        let who = if agent.is_here() { "the agent on host" } else { "host" };
        format!("{who} {} has not answered for {}", agent.name, format_duration(time))
    }
}
