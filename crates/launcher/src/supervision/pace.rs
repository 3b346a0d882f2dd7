//! Splits the time between samples into the parts of a step, and finds a straggler that stays. Pure.

use std::time::Duration;

use podrun_protocol::Sample;
use podrun_record::{InstanceTimes, Straggler, TimeSplit};

/// A straggler is named once it has cost so much of so many stretches in a row.
const NOTABLE_SHARE: f64 = 0.15;
const NOTABLE_STRETCHES: usize = 4;
/// Instance 0 often saves and logs alone, which is no news.
const NOTABLE_CAUSES: [&str; 3] = ["data", "compute", "optimizer"];

/// `before` may be empty. Instances that have made no step are left out.
pub(crate) fn split(before: &[Sample], now: &[Sample]) -> TimeSplit {
    let phases = |sample: &Sample| sample.status.as_ref()?.phases;
    let of_instance = |sample: &Sample| {
        let same_process = sample.find_in(before).filter(|old| old.pid == sample.pid);
        let (old, new) = (same_process.and_then(phases).unwrap_or_default(), phases(sample)?);
        let secs = std::array::from_fn(|part| {
            Duration::saturating_sub(new[part], old[part]).as_secs_f64()
        });
        Some(InstanceTimes { instance: sample.instance.0, host: sample.host.clone(), secs })
    };
    TimeSplit::new(now.iter().filter_map(of_instance).collect())
}

/// The instance that has been the straggler in the last stretches, and in how many.
#[derive(Default)]
pub(crate) struct StragglerWatch(Option<(usize, usize)>);

impl StragglerWatch {
    /// Returns the straggler when it has become notable.
    pub fn observe(&mut self, split: &TimeSplit) -> Option<Straggler> {
        let is_notable =
            |one: &Straggler| one.share >= NOTABLE_SHARE && NOTABLE_CAUSES.contains(&&*one.cause);
        let (before, found) = (self.0.take(), split.straggler().filter(is_notable)?);
        let count = before
            .filter(|&(instance, _)| instance == found.instance)
            .map_or(1, |(_, count)| count + 1);
        self.0 = Some((found.instance, count));
        (count == NOTABLE_STRETCHES).then_some(found)
    }
}
