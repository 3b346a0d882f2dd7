//! Has all hosts record the same steps for `podrun profile`, and puts their times on one clock.

use std::collections::{HashMap, HashSet};
use std::time::SystemTime;

use podrun_console::Error;
use podrun_protocol::{AgentCommand, ProfileCommand, ProfileEvent, TraceEvent};

use super::state::Attempt;
use crate::profile::{Client, ProfileRequest};

const NO_LIBRARY: &str = "no instance has joined podrun's library, which does the recording; wait \
                          until the job trains, or for a script without podrun use `torch.profiler`";

pub(super) struct Profiling {
    request: ProfileRequest,
    client: Client,
    start: SystemTime,
    /// The hosts whose answer to the last command has not come.
    awaited: HashSet<usize>,
    /// The highest count of steps when the hosts began.
    step: Option<u64>,
    is_collecting: bool,
    /// By host: the nanoseconds to add to its times.
    corrections: HashMap<usize, i64>,
}

/// A host read its clock between our question and its answer. If that fits, the clocks are trusted,
/// which NTP keeps closer than a round trip could.
fn correction(theirs: SystemTime, asked: SystemTime, answered: SystemTime) -> i64 {
    match theirs.max(asked).min(answered).duration_since(theirs) {
        Ok(behind) => behind.as_nanos() as i64,
        Err(ahead) => -(ahead.duration().as_nanos() as i64),
    }
}

impl Attempt<'_> {
    pub(super) fn on_profile_request(&mut self, request: ProfileRequest, client: Client) {
        // The earlier command may have been interrupted, and would then block this one for nothing.
        if let Some(earlier) = self.profiling.take() {
            earlier.client.send(Err(Error::new("another `podrun profile` has taken its place")));
        }
        let (start, awaited) = (SystemTime::now(), self.ask_hosts(ProfileCommand::Begin));
        let (step, is_collecting, corrections) = Default::default();
        self.profiling =
            Some(Profiling { request, client, start, awaited, step, is_collecting, corrections });
    }

    fn ask_hosts(&self, command: ProfileCommand) -> HashSet<usize> {
        let (command, live) = (AgentCommand::Profile(command), self.agents.live());
        let hosts = live.into_iter().filter(|&host| self.running[host] > 0);
        hosts.inspect(|&host| self.agents.send(host, &command)).collect()
    }

    pub(super) fn on_profile_event(&mut self, host: usize, event: ProfileEvent) {
        let Some(profiling) = &mut self.profiling else { return };
        match event {
            // The host's answer to a replaced request has stood in for this one.
            ProfileEvent::Begun { .. } if profiling.is_collecting => return,
            ProfileEvent::Begun { step, now } => {
                profiling.step = profiling.step.max(step);
                let correction = correction(now, profiling.start, SystemTime::now());
                profiling.corrections.insert(host, correction);
            }
            // This is of a recording that another has replaced.
            _ if !profiling.is_collecting => return,
            ProfileEvent::Trace(mut trace) => {
                let correction = profiling.corrections.get(&host).copied().unwrap_or(0);
                for TraceEvent { start, end, .. } in &mut trace.events {
                    [*start, *end] = [*start, *end].map(|it| it.wrapping_add_signed(correction));
                }
                trace.host = self.agents.name(host).into();
                return profiling.client.send(Ok(Some(trace)));
            }
            ProfileEvent::Ended => {}
        }
        self.profile_without(host);
    }

    /// Call it once `host` has answered, or never will.
    pub(super) fn profile_without(&mut self, host: usize) {
        self.profiling.iter_mut().for_each(|profiling| _ = profiling.awaited.remove(&host));
        let Some(mut profiling) = self.profiling.take_if(|it| it.awaited.is_empty()) else {
            return;
        };
        match profiling.step {
            None => profiling.client.send(Err(Error::new(NO_LIBRARY))),
            Some(_) if profiling.is_collecting => profiling.client.send(Ok(None)),
            Some(step) => {
                let ProfileRequest { steps, timeout } = profiling.request;
                let steps = step + 1..steps.saturating_add(step + 1);
                profiling.awaited = self.ask_hosts(ProfileCommand::Collect(steps, timeout));
                profiling.is_collecting = true;
                self.profiling = Some(profiling).filter(|it| !it.awaited.is_empty());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_clock_is_corrected_only_as_far_as_the_round_trip_proves_it_wrong() {
        let at = |nanos| SystemTime::UNIX_EPOCH + Duration::from_nanos(nanos);
        let found = [5, 105, 500].map(|theirs| correction(at(theirs), at(100), at(110)));
        assert_eq!(found, [95, 0, -390]);
    }
}
