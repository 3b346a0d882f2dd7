//! Where the time of a job's steps has gone, who has held the others up, and what to change. Pure.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::record::Record;

/// The parts of the time from an instance's first step on.
pub const TIME_PARTS: [&str; 7] =
    ["data", "compute", "communication", "waiting", "optimizer", "saving", "other"];
/// Seconds, in the order of [`TIME_PARTS`].
pub type PartSecs = [f64; 7];

const DATA: usize = 0;
const COMMUNICATION: usize = 2;
const WAITING: usize = 3;
/// What may help where each part is large, and from which share of the time on.
const ADVICE: [(f64, &str); 7] = [
    (0.1, "give the loader more `num_workers`, or prepare the samples beforehand"),
    (f64::INFINITY, ""),
    (0.2, "give a step more micro-batches, or the hosts a faster link"),
    (
        0.15,
        "give the instances equal work: a count of micro-batches that they divide, and samples of like lengths",
    ),
    (0.3, "give a step more micro-batches, or use a fused optimizer"),
    (0.05, "save less often, or to a faster disk"),
    (0.3, "evaluate and log less often"),
];
/// Less than this share of the time, or than this many seconds, is noise.
const MIN_SHARE: f64 = 0.05;
const MIN_SECS: f64 = 0.05;

/// The instance that the others have waited for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Straggler {
    /// Its number.
    pub instance: usize,
    /// Its host, if that is known.
    pub host: Option<String>,
    /// How much longer the median of the others waited.
    pub secs: f64,
    /// That as a share of the time.
    pub share: f64,
    /// The part in which it was slower, or `start` if it came late.
    pub cause: String,
}

impl fmt::Display for Straggler {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { instance, secs, share, cause, .. } = self;
        let host = self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default();
        let cause = if cause == "other" { "other work" } else { cause };
        write!(
            formatter,
            "instance {instance}{host} is the straggler: the others waited {secs:.1} s, or {:.0}% of the time, for its {cause}",
            100.0 * share
        )
    }
}

/// One instance's part of a [`TimeSplit`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct InstanceTimes {
    pub instance: usize,
    pub host: Option<String>,
    pub secs: PartSecs,
}

impl InstanceTimes {
    /// Its seconds of waiting.
    pub fn waiting(&self) -> f64 {
        self.secs[WAITING]
    }
}

/// The instances' time over one stretch of a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimeSplit(pub Vec<InstanceTimes>);

impl TimeSplit {
    /// Between hosts, an instance cannot tell a wait for a peer from a wait for its bytes. So what
    /// even the slowest instance has waited counts as communication.
    pub fn new(mut all: Vec<InstanceTimes>) -> Self {
        if all.iter().any(|one| one.host != all[0].host) {
            let least = all.iter().map(InstanceTimes::waiting).fold(f64::INFINITY, f64::min);
            for InstanceTimes { secs, .. } in &mut all {
                secs[WAITING] -= least;
                secs[COMMUNICATION] += least;
            }
        }
        Self(all)
    }

    /// That of a job's last attempt. It is empty unless the program uses podrun's library.
    pub fn of(record: &Record) -> Self {
        let hosts: Vec<_> = record
            .hosts
            .iter()
            .flat_map(|(name, count)| std::iter::repeat_n(name, *count))
            .collect();
        let all = record.instances.iter().filter_map(|one| {
            let host = hosts.get(one.instance).map(|&name| name.clone());
            Some(InstanceTimes { instance: one.instance, host, secs: one.part_secs()? })
        });
        Self::new(all.collect())
    }

    /// The mean over the instances.
    pub fn mean(&self) -> PartSecs {
        std::array::from_fn(|part| {
            self.0.iter().map(|one| one.secs[part] / self.0.len() as f64).sum()
        })
    }

    /// The instance that has waited least, if the others have waited notably longer.
    pub fn straggler(&self) -> Option<Straggler> {
        let InstanceTimes { instance, host, secs: own } =
            self.0.iter().min_by(|a, b| a.waiting().total_cmp(&b.waiting()))?;
        let excess = |part: usize| {
            let others = self.0.iter().filter(|one| one.instance != *instance);
            let mut secs: Vec<_> = others.map(|one| one.secs[part]).collect();
            secs.sort_by(f64::total_cmp);
            Some(
                own[part]
                    - secs.get(secs.len().checked_sub(1)? / 2)?.midpoint(secs[secs.len() / 2]),
            )
        };
        let secs = -excess(WAITING)?;
        let parts: Vec<_> = (0..own.len())
            .filter(|&part| part != WAITING)
            .filter_map(|part| Some((part, excess(part)?)))
            .collect();
        let (part, _) = parts.iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let is_late = parts.iter().map(|(_, more)| more).sum::<f64>() < secs / 2.0;
        let cause = if is_late { "start" } else { TIME_PARTS[*part] }.into();
        let share = secs / self.mean().iter().sum::<f64>();
        let found = Straggler { instance: *instance, host: host.clone(), secs, share, cause };
        (secs > MIN_SECS && share > MIN_SHARE).then_some(found)
    }

    /// One sentence on what to change.
    pub fn advice(&self) -> Option<String> {
        let (mean, straggler) = (self.mean(), self.straggler());
        let total = Some(mean.iter().sum::<f64>()).filter(|&total| total > 0.0)?;
        let large = (0..mean.len()).filter(|&part| mean[part] / total >= ADVICE[part].0);
        Some(match (large.max_by(|&a, &b| mean[a].total_cmp(&mean[b])), straggler) {
            (None | Some(WAITING | DATA), Some(straggler)) if straggler.cause == TIME_PARTS[DATA] => {
                format!("{straggler}; look at its host's disk and cores, or give the loader more `num_workers`")
            }
            (None | Some(WAITING), Some(straggler)) => format!("{straggler}; give it less work, or a faster device"),
            (Some(part), _) => format!("{:.0}% of the time goes to {}; {}", 100.0 * mean[part] / total, TIME_PARTS[part], ADVICE[part].1),
            (None, None) => "nothing but compute takes much of the time, so only more or faster devices would help".into(),
        })
    }
}

/// Splits a whole job into start-up, useful steps, steps done again, and recovery, as text.
/// Returns `None` unless it has made a step, and has ended.
pub fn run_split(record: &Record) -> Option<String> {
    let mut left = record.ending.as_ref()?.secs;
    let mut take = |secs: f64| {
        let taken = secs.min(left);
        left -= taken;
        taken
    };
    let start_up = take(record.start_up_secs?);
    let pauses = record
        .recoveries
        .iter()
        .map(|one| one.secs)
        .chain(record.resizes.iter().map(|one| one.secs));
    let recovery = take(pauses.flatten().fold(0.0, |sum, secs| sum + secs));
    let step_secs = record
        .instances
        .first()
        .and_then(|one| Some(one.part_secs()?.iter().sum::<f64>() / one.steps_made?.max(1) as f64));
    let steps_again: u64 = record.recoveries.iter().filter_map(|one| one.steps_again).sum();
    let again = take(steps_again as f64 * step_secs.unwrap_or(0.0));
    Some(format!(
        "start-up {start_up:.1} s, useful steps {left:.1} s, steps done again {again:.1} s, \
         recovery {recovery:.1} s"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(hosts: [&str; 3], secs: [PartSecs; 3]) -> TimeSplit {
        let one = |instance: usize| InstanceTimes {
            instance,
            host: Some(hosts[instance].into()),
            secs: secs[instance],
        };
        TimeSplit::new((0..3).map(one).collect())
    }

    #[test]
    fn a_wait_that_all_hosts_share_is_communication() {
        let secs = [[0.0, 5.0, 0.0, 5.0, 0.0, 0.0, 0.0]; 3];
        assert!(
            split(["a", "b", "c"], secs)
                .advice()
                .unwrap()
                .starts_with("50% of the time goes to communication")
        );
        assert!(
            split(["a"; 3], secs).advice().unwrap().starts_with("50% of the time goes to waiting")
        );
    }

    #[test]
    fn the_straggler_is_named_with_the_part_in_which_it_is_slow() {
        let (usual, slow) =
            ([0.0, 8.0, 0.0, 2.0, 0.0, 0.0, 0.0], [2.0, 8.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        let found = split(["a"; 3], [usual, slow, usual]).straggler().unwrap();
        assert_eq!((found.instance, found.secs, &*found.cause), (1, 2.0, "data"));
        assert_eq!(split(["a"; 3], [usual; 3]).straggler(), None);
    }
}
