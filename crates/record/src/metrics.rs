//! The history of a job's metrics, one JSON line for each report, in bounded space.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;

use crate::store::{private_file, replace};

pub(crate) const METRICS: &str = "metrics.jsonl";
const FILE_BYTES: usize = 1 << 20;
/// Reports with yet more different sets of names are not kept.
const MAX_SERIES: usize = 1000;

/// One line.
#[derive(Deserialize)]
pub struct Report {
    /// The steps that had been made.
    pub step: u64,
    /// `None` stands for one that is not finite.
    pub metrics: BTreeMap<String, Option<f64>>,
}

/// When the file is full, each series with many reports loses every other one, now and later.
pub(crate) struct History {
    path: PathBuf,
    file: Option<File>,
    len: usize,
    /// By the names in a report.
    series: BTreeMap<Vec<String>, Series>,
    /// The series of each line in the file.
    lines: Vec<usize>,
}

struct Series {
    number: usize,
    seen: usize,
    stride: usize,
}

impl History {
    pub fn new(path: PathBuf) -> Self {
        Self { path, file: None, len: 0, series: BTreeMap::new(), lines: Vec::new() }
    }

    pub fn add(&mut self, step: u64, secs: f64, values: &[(String, f64)]) -> io::Result<()> {
        let (names, number) =
            (values.iter().map(|(name, _)| name.clone()).collect(), self.series.len());
        if number >= MAX_SERIES && !self.series.contains_key(&names) {
            return Ok(());
        }
        let series = self.series.entry(names).or_insert(Series { number, seen: 0, stride: 1 });
        series.seen += 1;
        if !(series.seen - 1).is_multiple_of(series.stride) {
            return Ok(());
        }
        self.lines.push(series.number);
        let metrics: BTreeMap<_, _> = values.iter().cloned().collect();
        let line = format!("{}\n", json!({ "step": step, "secs": secs, "metrics": metrics }));
        let file = self.file.take().map_or_else(|| private_file(&self.path), Ok)?;
        self.file.insert(file).write_all(line.as_bytes())?;
        self.len += line.len();
        if self.len > FILE_BYTES { self.thin() } else { Ok(()) }
    }

    fn thin(&mut self) -> io::Result<()> {
        let mut counts = vec![0; self.series.len()];
        self.lines.iter().for_each(|&series| counts[series] += 1);
        let most = counts.iter().copied().max().unwrap_or(0);
        let is_thinned = |series: usize| 2 * counts[series] >= most;
        for series in self.series.values_mut().filter(|series| is_thinned(series.number)) {
            series.stride = series.stride.saturating_mul(2);
        }
        let (text, mut seen) = (fs::read_to_string(&self.path)?, vec![0; counts.len()]);
        let kept =
            text.split_inclusive('\n').zip(self.lines.iter().copied()).filter(|&(_, series)| {
                seen[series] += 1;
                !is_thinned(series) || (seen[series] % 2 == 1 && most > 1)
            });
        let (text, lines): (String, _) = kept.unzip();
        replace(&self.path, text.as_bytes())?;
        (self.file, self.len, self.lines) = (None, text.len(), lines);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_series_is_thinned_evenly_and_a_short_one_stays_whole() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::new(folder.path().join("metrics"));
        for step in 0..100_000 {
            history.add(step, 0.0, &[("loss".into(), 0.5)]).unwrap();
            if step % 1000 == 0 {
                history.add(step, 0.0, &[("accuracy".into(), 0.5)]).unwrap();
            }
        }
        let text = fs::read_to_string(&history.path).unwrap();
        assert!(text.len() <= FILE_BYTES);
        assert_eq!(text.matches("accuracy").count(), 100);
        let losses = text.lines().filter(|line| line.contains("loss"));
        let step = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["step"].as_u64();
        assert!(losses.map(step).eq((0..100_000).step_by(8).map(Some)));
    }
}
