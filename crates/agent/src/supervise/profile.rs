//! Records this host's instances for `podrun profile`.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use podrun_layout::Instance;
use podrun_protocol::{AgentEvent, InstanceTrace, Link, ProfileEvent};
use podrun_rendezvous::{Activity, InstanceStatus, Server, TraceEvent, monotonic_nanos};

pub(crate) struct Recording {
    instances: Vec<Instance>,
    /// The start, by the monotonic clock.
    start: u64,
    /// The wall clock, less the monotonic one.
    clock_offset: u64,
    /// The counts of steps between which events are wanted, and when to give up on them.
    goal: Option<(Range<u64>, Option<Instant>)>,
}

impl Recording {
    pub fn begin(instances: Vec<Instance>, rendezvous: &Server, link: &Link) -> io::Result<Self> {
        let (start, now) = (monotonic_nanos(), SystemTime::now());
        let all = instances.iter().filter_map(|&one| rendezvous.counters(one));
        let step = all.inspect(|counters| counters.begin_trace(start)).map(|it| it.step()).max();
        link.send(&AgentEvent::Profile(ProfileEvent::Begun { step, now }))?;
        let wall = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let clock_offset = (wall.as_nanos() as u64).wrapping_sub(start);
        Ok(Self { instances, start, clock_offset, goal: None })
    }

    pub fn aim_at(&mut self, steps: Range<u64>, timeout: Duration) {
        self.goal = Some((steps, Instant::now().checked_add(timeout)));
    }

    pub fn is_over(&self, rendezvous: &Server) -> bool {
        let Some((steps, deadline)) = &self.goal else { return false };
        let mut all = self.instances.iter().filter_map(|&one| rendezvous.counters(one));
        deadline.is_some_and(|time| time <= Instant::now())
            || all.all(|counters| counters.step() >= steps.end || counters.trace.is_full())
    }

    pub fn end(self, rendezvous: &Server, link: &Link) -> io::Result<()> {
        let steps = self.goal.map_or(0..u64::MAX, |(steps, _)| steps);
        for &instance in &self.instances {
            let Some(trace) = rendezvous.counters(instance).map(|it| &it.trace) else { continue };
            let (mut all, is_full) = (trace.end(self.start), trace.is_full());
            let InstanceStatus { has_left, wait, .. } =
                rendezvous.status(instance).unwrap_or_default();
            let last = all.iter().map(|event| event.end).max().unwrap_or(self.start);
            let end = if is_full || has_left { last } else { monotonic_nanos() };
            // A wait is recorded when it ends, which one in a hung job never does.
            all.extend(wait.map(|_| TraceEvent { activity: Activity::Wait, start: last, end }));
            let mut events = spans(all, &steps, self.start..end);
            for TraceEvent { start, end, .. } in &mut events {
                [*start, *end] = [*start, *end].map(|time| time.wrapping_add(self.clock_offset));
            }
            let trace = InstanceTrace { instance, host: String::new(), events, is_full, has_left };
            link.send(&AgentEvent::Profile(ProfileEvent::Trace(trace)))?;
        }
        link.send(&AgentEvent::Profile(ProfileEvent::Ended))
    }
}

/// Gives steps and phases their lengths, and keeps what lies between the counts of `steps`. If the
/// last count was not reached, all of the `recorded` time is kept, since it shows why.
fn spans(mut events: Vec<TraceEvent>, steps: &Range<u64>, recorded: Range<u64>) -> Vec<TraceEvent> {
    events.sort_by_key(|event| event.start);
    let time_of = |step| events.iter().find(|it| it.activity == Activity::Step(step));
    let wanted = time_of(steps.start).zip(time_of(steps.end));
    let window = wanted.map_or(recorded.clone(), |(first, last)| first.start..last.start);
    let (mut kept, mut count) = (Vec::<TraceEvent>::new(), None);
    let mut phase = None::<usize>;
    for event in events {
        match event.activity {
            Activity::Step(_) => {
                kept.extend(count.replace(event.start).map(|start| TraceEvent { start, ..event }));
            }
            Activity::Phase(_) if phase.is_some_and(|at| kept[at].activity == event.activity) => {}
            Activity::Phase(_) => {
                phase.replace(kept.len()).inspect(|&before| kept[before].end = event.start);
                kept.push(TraceEvent { end: recorded.end, ..event });
            }
            _ => kept.push(event),
        }
    }
    let clip = |event: TraceEvent| {
        let (start, end) = (event.start.max(window.start), event.end.min(window.end));
        let is_moment_inside = event.start == event.end && start == end;
        (start < end || is_moment_inside).then_some(TraceEvent { start, end, ..event })
    };
    kept.into_iter().filter_map(clip).collect()
}

#[cfg(test)]
mod tests {
    use podrun_rendezvous::Phase::{Compute, Data};

    use super::Activity::{Phase, Sent, Step, Wait};
    use super::*;

    fn spans_of(steps: Range<u64>) -> Vec<(Activity, u64, u64)> {
        let events = [
            (Phase(Data), 1, 1),
            (Sent(1, 8), 2, 2),
            (Step(5), 10, 10),
            (Wait, 8, 12),
            (Phase(Compute), 13, 13),
            (Phase(Compute), 14, 14),
            (Sent(1, 9), 15, 15),
            (Step(6), 20, 20),
            (Step(7), 30, 30),
        ];
        let events = events.map(|(activity, start, end)| TraceEvent { activity, start, end });
        spans(events.into(), &steps, 0..40)
            .iter()
            .map(|it| (it.activity, it.start, it.end))
            .collect()
    }

    #[test]
    fn only_the_wanted_steps_are_kept() {
        let expected = [
            (Phase(Data), 10, 13),
            (Wait, 10, 12),
            (Phase(Compute), 13, 20),
            (Sent(1, 9), 15, 15),
            (Step(6), 10, 20),
        ];
        assert_eq!(spans_of(5..6), expected);
    }

    #[test]
    fn all_is_kept_if_the_last_step_never_came() {
        let all = spans_of(5..9);
        assert_eq!(
            (all.len(), all[0], all[3]),
            (7, (Phase(Data), 1, 13), (Phase(Compute), 13, 40))
        );
    }
}
