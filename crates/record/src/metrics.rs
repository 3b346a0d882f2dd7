//! The history of a job's metrics, one JSON line for each report, in bounded space.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;

use crate::files::{private_file, replace};
use crate::spikes::{SPIKE, Trend};

pub(crate) const METRICS: &str = "metrics.jsonl";
const FILE_BYTES: usize = 1 << 20;
/// A *series* is the reports with one set of names. Series beyond this number are not kept.
const MAX_SERIES: usize = 1000;
/// The largest spikes are kept, up to this many bytes.
const SPIKE_BYTES: usize = FILE_BYTES / 4;

/// One line of the file.
#[derive(Deserialize)]
pub struct MetricsLine {
    /// The steps that had been made.
    pub step: u64,
    /// `None` stands for one that is not finite.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// Whether podrun has reported them by itself.
    #[serde(default)]
    pub automatic: bool,
}

/// The writer of the file. When it is full, each series with many reports is downsampled by two,
/// now and later. Reports with a spike or a NaN stay.
pub(crate) struct History {
    path: PathBuf,
    file: Option<File>,
    len: usize,
    /// The series, by the names in their reports.
    series: BTreeMap<Vec<String>, Series>,
    lines: Vec<Line>,
    /// The score from which a spike is kept. It rises when there are too many.
    min_score: f64,
}

/// What is remembered of each line in the file.
#[derive(Clone, Copy)]
struct Line {
    series: usize,
    /// The line's index among all the reports of its series.
    index: usize,
    score: f64,
}

struct Series {
    number: usize,
    seen: usize,
    stride: usize,
    /// The trend of each name.
    trends: Vec<Trend>,
}

impl History {
    pub fn new(path: PathBuf) -> Self {
        let (series, lines) = Default::default();
        Self { path, file: None, len: 0, series, lines, min_score: SPIKE }
    }

    pub fn add(
        &mut self,
        step: u64,
        secs: f64,
        values: &[(String, f64)],
        is_automatic: bool,
    ) -> io::Result<()> {
        let (names, number) =
            (values.iter().map(|(name, _)| name.clone()).collect(), self.series.len());
        if number >= MAX_SERIES && !self.series.contains_key(&names) {
            return Ok(());
        }
        let trends = vec![Trend::default(); values.len()];
        let series =
            self.series.entry(names).or_insert(Series { number, seen: 0, stride: 1, trends });
        let scores =
            series.trends.iter_mut().zip(values).map(|(one, (_, value))| one.score(*value));
        let line =
            Line { series: series.number, index: series.seen, score: scores.fold(0.0, f64::max) };
        series.seen += 1;
        if !line.index.is_multiple_of(series.stride) && line.score < self.min_score {
            return Ok(());
        }
        self.lines.push(line);
        let metrics: BTreeMap<_, _> = values.iter().cloned().collect();
        let mut line = json!({ "step": step, "secs": secs, "metrics": metrics });
        if is_automatic {
            line["automatic"] = true.into();
        }
        let line = format!("{line}\n");
        let file = self.file.take().map_or_else(|| private_file(&self.path), Ok)?;
        self.file.insert(file).write_all(line.as_bytes())?;
        self.len += line.len();
        if self.len > FILE_BYTES { self.thin() } else { Ok(()) }
    }

    fn thin(&mut self) -> io::Result<()> {
        let text = fs::read_to_string(&self.path)?;
        let lines: Vec<_> = text.split_inclusive('\n').zip(self.lines.iter().copied()).collect();
        let is_spike = self.spikes_among(&lines);
        let mut counts = vec![0; self.series.len()];
        for ((_, line), _) in lines.iter().zip(&is_spike).filter(|(_, is_spike)| !**is_spike) {
            counts[line.series] += 1;
        }
        let most = counts.iter().copied().max().unwrap_or(0);
        let mut strides = vec![1; counts.len()];
        for series in self.series.values_mut() {
            if 2 * counts[series.number] >= most {
                series.stride = series.stride.saturating_mul(2);
            }
            strides[series.number] = series.stride;
        }
        let kept = lines.into_iter().zip(is_spike).filter_map(|((text, line), is_spike)| {
            let is_due = line.index.is_multiple_of(strides[line.series]) && most > 1;
            (is_spike || is_due).then_some((text, line))
        });
        let (text, lines): (String, _) = kept.unzip();
        replace(&self.path, text.as_bytes())?;
        (self.file, self.len, self.lines) = (None, text.len(), lines);
        Ok(())
    }

    /// For each line, whether it is one of the largest spikes. Of equals, the earliest are.
    fn spikes_among(&mut self, lines: &[(&str, Line)]) -> Vec<bool> {
        let mut order: Vec<_> = (0..lines.len()).filter(|&at| lines[at].1.score >= SPIKE).collect();
        order.sort_by(|&a, &b| lines[b].1.score.total_cmp(&lines[a].1.score));
        let (mut is_spike, mut bytes) = (vec![false; lines.len()], 0);
        for at in order {
            bytes += lines[at].0.len();
            if bytes > SPIKE_BYTES {
                self.min_score = lines[at].1.score.next_up();
                break;
            }
            is_spike[at] = true;
        }
        is_spike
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
            history.add(step, 0.0, &[("loss".into(), 0.5)], false).unwrap();
            if step % 1000 == 0 {
                history.add(step, 0.0, &[("accuracy".into(), 0.5)], false).unwrap();
            }
        }
        let text = fs::read_to_string(&history.path).unwrap();
        assert!(text.len() <= FILE_BYTES);
        assert_eq!(text.matches("accuracy").count(), 100);
        let losses = text.lines().filter(|line| line.contains("loss"));
        let step = |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["step"].as_u64();
        assert!(losses.map(step).eq((0..100_000).step_by(8).map(Some)));
    }

    #[test]
    fn thinning_keeps_spikes_and_nans_within_the_limit() {
        let folder = tempfile::tempdir().unwrap();
        let mut history = History::new(folder.path().join("metrics"));
        for step in 0..200_000 {
            let value = match step {
                1001 | 90_001 => 1e6,
                1003 | 90_003 => 5.0,
                2001 | 95_001 | 100_001.. => f64::NAN,
                _ => 1.0 + 0.1 * (step as f64).sin(),
            };
            history.add(step, 0.0, &[("loss".into(), value)], false).unwrap();
        }
        let text = fs::read_to_string(&history.path).unwrap();
        assert!(text.len() <= FILE_BYTES);
        let has = |step: u64| {
            text.lines().any(|line| serde_json::from_str::<MetricsLine>(line).unwrap().step == step)
        };
        assert!([1001, 1003, 2001, 90_001, 90_003, 95_001, 100_001].into_iter().all(has));
        assert!(![1005, 90_005, 199_999].into_iter().any(has));
    }
}
