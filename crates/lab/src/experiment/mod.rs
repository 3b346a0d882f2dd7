//! A named, repeatable training run, for one seed or several.

mod plan;
mod record;

use std::collections::BTreeMap;
use std::path::Path;

use podrun_launch::Outcome;

pub use self::plan::{Layout, Training, Wish};
pub use self::record::{Experiment, Run};
use crate::figures::{self, Spread};
use crate::jobs::{Ended, Job, Jobs};

impl Run {
    /// Runs `job`, and notes how that went.
    pub fn make(&mut self, jobs: &mut Jobs<()>, job: Job) -> Result<(), Outcome> {
        let ended = jobs.run(job)?;
        let record = ended.record()?;
        self.jobs.push(record.id.clone());
        self.result = Some(ended.outcome.result().into());
        (self.versions, self.git_commit) = (record.versions.clone(), record.git_commit.clone());
        let reported =
            record.metrics.iter().filter_map(|(name, value)| Some((name.clone(), (*value)?)));
        self.metrics.extend(reported);
        self.read_output(&ended);
        if ended.outcome.code == 0 { Ok(()) } else { Err(ended.outcome) }
    }

    /// From instance 0's last line that has a hash, or else its very last.
    fn read_output(&mut self, ended: &Ended) {
        let log = ended.log();
        let lines = || log.lines().rev().filter_map(|line| line.strip_prefix("[0] "));
        let hash_in = |line| {
            let is_hash =
                |text: &str| text.len() >= 8 && text.bytes().all(|one| one.is_ascii_hexdigit());
            figures::pairs(line).find(|&(name, value)| name == "weights" && is_hash(value))
        };
        let with_hash = lines().find(|line| hash_in(line).is_some());
        self.weights = with_hash.and_then(hash_in).map(|(_, hash)| hash.into());
        let pairs = with_hash.or_else(|| lines().next()).into_iter().flat_map(figures::pairs);
        for (name, value) in pairs.filter(|&(name, _)| name != "weights") {
            if let Some(value) =
                figures::number(value).filter(|_| name.starts_with(char::is_alphabetic))
            {
                self.metrics.insert(name.into(), value);
            }
        }
    }

    /// Whether it has ended well.
    pub fn is_done(&self) -> bool {
        self.result.as_deref() == Some("ok")
    }

    /// Whether `replay` has this run's hash. If not, what else differs.
    pub fn confirm(&self, replay: &Self, directory: &Path) -> Result<(), Outcome> {
        if self.weights == replay.weights {
            return Ok(());
        }
        let shown = |value: Option<&String>| value.map_or("none", String::as_str).to_owned();
        let versions =
            self.versions.iter().map(|(name, was)| (&**name, Some(was), replay.versions.get(name)));
        let commit = ("the commit", self.git_commit.as_ref(), replay.git_commit.as_ref());
        let changes = versions.chain([commit]).filter(|(_, was, is)| was != is);
        let changes: Vec<_> = changes
            .map(|(name, was, is)| format!("{name} was {}, and is {}", shown(was), shown(is)))
            .collect();
        let hint = match changes[..] {
            [] => {
                "if the program and its data are unchanged, `podrun verify` finds the cause".into()
            }
            _ => changes.join("; "),
        };
        let (was, is) = (shown(self.weights.as_ref()), shown(replay.weights.as_ref()));
        let cause = format!(
            "the replay in {} differs: its hash is {is}, and the record has {was}; {hint}",
            directory.display()
        );
        Err(Outcome::failure(1, cause))
    }
}

impl Experiment {
    /// Each metric's last value, over the seeds that are done.
    pub fn spreads(&self) -> BTreeMap<&str, Spread> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for (name, &value) in
            self.runs.iter().filter(|run| run.is_done()).flat_map(|run| &run.metrics)
        {
            values.entry(&**name).or_default().push(value);
        }
        values.into_iter().filter_map(|(name, all)| Some((name, Spread::of(&all)?))).collect()
    }
}
