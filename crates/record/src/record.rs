//! The format of `record.json`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::time_split::PartSecs;

/// Version 1 has no times in its log, and its `compute_secs` is all that is not data or waiting.
pub(crate) const VERSION: u32 = 2;

/// What a job ran, and how it went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The format's version.
    pub version: u32,
    /// The job's name, and its folder's: the time of its start, in UTC.
    pub id: String,
    /// The user's `--name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// The program and its arguments, without secrets.
    pub command: Vec<String>,
    /// The names of the variables that `-x` set.
    pub variables: Vec<String>,
    /// The working directory.
    pub directory: String,
    /// The commit that was checked out there.
    pub git_commit: Option<String>,
    /// The launcher's host.
    pub host: String,
    /// The launcher's process.
    pub pid: u32,
    /// The name of the socket at which the live launcher answers its user.
    pub socket: Option<String>,
    /// The name of the socket at which it takes its user's resizes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resize_socket: Option<String>,
    /// The name of the socket at which it takes `podrun profile`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile_socket: Option<String>,
    /// The layout of the last attempt.
    pub layout: RecordedLayout,
    /// Its hosts, each with its number of instances.
    pub hosts: Vec<(String, usize)>,
    /// The versions of podrun, the kernel, and what the program reported.
    pub versions: BTreeMap<String, String>,
    /// The time of the start, in RFC 3339.
    pub started: String,
    /// The number of restarts.
    pub restarts: usize,
    /// `None` while it runs, or if its launcher was killed.
    pub ending: Option<JobEnding>,
    /// What each instance of the last attempt used.
    pub instances: Vec<InstanceUsage>,
    /// The last value of each metric. `None` stands for one that is not finite.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// Each reason why another run of the job may give other bits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub not_repeatable: Vec<String>,
    /// The failures after which it went on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recoveries: Vec<Recovery>,
    /// The resizes for which it has saved and stopped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resizes: Vec<Resize>,
    /// The path of the newest whole checkpoint, on the first instance's host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    /// The time until the first step began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_up_secs: Option<f64>,
    /// Where the time went, from one stretch of the run to the next.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Stretch>,
    /// A checksum of samples of the weights, after some of the steps.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub weights: BTreeMap<u64, u32>,
}

/// Some seconds of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    /// The steps that were complete at its end.
    pub step: u64,
    /// The mean over the instances.
    pub secs: PartSecs,
}

/// A change of a job's layout, and what that cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resize {
    /// What has asked for it: the command, or the return of hosts.
    pub cause: String,
    /// The last step of the old layout, which was saved.
    pub step: u64,
    /// The old layout.
    pub from: Extent,
    /// The new one.
    pub to: Extent,
    /// The time from the request to save until the next attempt's first step was complete.
    pub secs: Option<f64>,
    /// Why the new layout made no step. The job then went back to the old one, unless it ended.
    pub failure: Option<String>,
}

/// A layout with its hosts. It is shown in the forms that `-n`, `-r` and `-H` take.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    /// Its counts.
    pub layout: RecordedLayout,
    /// Its hosts, each with its number of instances.
    pub hosts: Vec<(String, usize)>,
}

impl fmt::Display for Extent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |(name, count): &(String, usize)| {
            if self.hosts.len() > 1 { format!("{name}:{count}") } else { name.clone() }
        };
        let hosts: Vec<_> = self.hosts.iter().map(named).collect();
        write!(formatter, "{} on {}", self.layout, hosts.join(","))
    }
}

/// A failure after which a job went on, and what that cost. Times count from the failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Recovery {
    /// What failed.
    pub cause: String,
    /// The last step before it, if the program counts steps.
    pub step: Option<u64>,
    /// Whether the survivors trained on, and were not restarted.
    pub is_in_place: bool,
    /// The time until the next step was complete.
    pub secs: Option<f64>,
    /// The steps that had been complete, and were made again.
    pub steps_again: Option<u64>,
    /// In place, the time until the replacement had joined.
    pub secs_to_join: Option<f64>,
}

impl Record {
    /// Its result, or else `running` or `lost`.
    pub fn state(&self, is_live: bool) -> &str {
        let unfinished = if is_live { "running" } else { "lost" };
        self.ending.as_ref().map_or(unfinished, |ending| &ending.result)
    }
}

/// A layout's counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct RecordedLayout {
    pub instances: usize,
    pub replicas: usize,
    pub devices_per_replica: usize,
    pub threads_per_replica: usize,
}

impl fmt::Display for RecordedLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "-n {} -r {}", self.instances, self.replicas)
    }
}

/// How a job ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobEnding {
    /// `ok`, `failed`, `out of memory`, `stalled`, `time limit` or `stopped`.
    pub result: String,
    /// The launcher's exit code.
    pub code: u8,
    /// The root cause of a failure.
    pub cause: Option<String>,
    /// The time of the end, in RFC 3339.
    pub ended: String,
    /// The job's duration.
    pub secs: f64,
}

/// What one instance used. The options are known for programs that use podrun's library. The times
/// count from the first step on. Without steps, `compute_secs` is all that is not data or waiting.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct InstanceUsage {
    pub instance: usize,
    pub peak_memory_bytes: u64,
    pub cpu_secs: f64,
    pub step: Option<u64>,
    pub compute_secs: Option<f64>,
    pub data_secs: Option<f64>,
    pub waiting_secs: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub communication_secs: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub optimizer_secs: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub saving_secs: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_secs: Option<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps_made: Option<u64>,
}

impl InstanceUsage {
    /// Its times, if the program has measured them.
    pub fn part_secs(&self) -> Option<PartSecs> {
        let [communication, optimizer, saving, other] =
            [self.communication_secs, self.optimizer_secs, self.saving_secs, self.other_secs]
                .map(Option::unwrap_or_default);
        Some([
            self.data_secs?,
            self.compute_secs?,
            communication,
            self.waiting_secs?,
            optimizer,
            saving,
            other,
        ])
    }
}
