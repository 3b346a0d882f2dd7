//! The runs' part of the page.

use std::collections::{BTreeMap, BTreeSet};

use maud::{Markup, html};
use podrun_record::{Record, RecordDir};

use super::comparison::Comparison;
use super::plots::{self, LineStyle, Series};
use super::{colours, figure, swatch, times};
use crate::numbers::rounded;

/// Further metrics stand only in the table.
const MAX_PLOTS: usize = 48;

/// A job, or the jobs of a run that was resumed.
pub struct ReportRun {
    pub(super) name: String,
    /// The record of its last job.
    pub(super) record: Record,
    state: String,
    /// The values by metric and step. `None` stands for one that is not finite.
    curves: BTreeMap<String, BTreeMap<u64, Option<f64>>>,
}

impl ReportRun {
    /// `record` is that of the last of `jobs`.
    pub fn new(name: String, record: Record, jobs: &[RecordDir]) -> Self {
        let reports: Vec<_> = jobs.iter().flat_map(RecordDir::history).collect();
        let has_steps = reports.iter().any(|report| report.step > 0);
        let mut curves = BTreeMap::<_, BTreeMap<_, _>>::new();
        for report in reports {
            for (name, value) in report.metrics {
                let curve = curves.entry(name).or_default();
                // Where podrun does not see the steps, each report of a metric stands for one.
                curve.insert(if has_steps { report.step } else { curve.len() as u64 + 1 }, value);
            }
        }
        let state = record.state(jobs.last().is_some_and(RecordDir::is_live)).into();
        Self { name, record, state, curves }
    }
}

pub fn section(runs: &[ReportRun]) -> Markup {
    html! {
        section {
            h2 { "Runs" }
            (overview(runs))
            @for run in runs { @for reason in &run.record.not_repeatable { p { (run.name) " is not repeatable: " (reason) } } }
            @for run in &runs[1..] { (Comparison::new(&runs[0].record, &run.record).to_html([&runs[0].name, &run.name])) }
            h3 { "Metrics" }
            .row { @for title in titles(runs) { (curves(runs, &title)) } }
            h3 { "Where the time went" }
            (times::legend())
            .row { @for run in runs { (times::of_run(&run.name, &run.record)) } }
            details {
                summary { "Commands" }
                @for run in runs { p { (run.name) } pre { (shell_words::join(&run.record.command)) } }
            }
        }
    }
}

fn overview(runs: &[ReportRun]) -> Markup {
    let heads = "run,state,time,instances,replicas,devices per replica,hosts,last metrics";
    html! {
        table {
            tr { @for head in heads.split(',') { th { (head) } } }
            @for (number, ReportRun { name, record, state, .. }) in runs.iter().enumerate() {
                tr {
                    td.name { (swatch(colours::of_series(number))) (name) }
                    td { (state) @if let Some(cause) = record.ending.as_ref().and_then(|one| one.cause.as_ref()) { ": " (cause) } }
                    td.name { @if let Some(ending) = &record.ending { (format!("{:.1} s", ending.secs)) } }
                    td { (record.layout.instances) }
                    td { (record.layout.replicas) }
                    td { (record.layout.devices_per_replica) }
                    td { @for (host, count) in &record.hosts { (host) @if record.hosts.len() > 1 { ":" (count) } " " } }
                    td { @for (name, value) in &record.metrics { (name) "=" (rounded(value.unwrap_or(f64::NAN))) " " } }
                }
            }
        }
    }
}

/// Returns the title of a metric's plot, which its values in training and in validation share.
fn title_of(metric: &str) -> String {
    let name = metric.to_lowercase();
    let is_stage =
        |word: &str| ["train", "eval", "val", "valid", "validation", "test"].contains(&word);
    let bare = name.split_once(['_', '/', '.']).filter(|(first, _)| is_stage(first));
    bare.map_or(&*name, |(_, rest)| rest).into()
}

/// The loss comes first, also if no run has one.
fn titles(runs: &[ReportRun]) -> impl Iterator<Item = String> {
    let mut all: BTreeSet<_> =
        runs.iter().flat_map(|run| run.curves.keys()).map(|name| title_of(name)).collect();
    all.remove("loss");
    ["loss".into()].into_iter().chain(all).take(MAX_PLOTS)
}

fn curves(runs: &[ReportRun], title: &str) -> Markup {
    let (mut all, mut notes) = (Vec::new(), String::new());
    for (number, run) in runs.iter().enumerate() {
        let named = run.curves.iter().map(|(name, curve)| (name.to_lowercase(), curve));
        for (name, curve) in named.filter(|(name, _)| title_of(name) == title) {
            if let Some((step, _)) = curve.iter().find(|(_, value)| value.is_none()) {
                notes += &format!(" In {}, {name} is not finite at step {step}.", run.name);
            }
            let is_held_out = name != title && !name.starts_with("train");
            let points =
                curve.iter().filter_map(|(&step, &value)| Some((step as f64, value?))).collect();
            let look = if is_held_out { LineStyle::Dashes } else { LineStyle::Line };
            all.push(Series { points, colour: colours::of_series(number), look });
        }
    }
    if all.is_empty() {
        return html! { p { "No run has reported its " (title) "." } };
    }
    let has_dashes = all.iter().any(|series| series.look == LineStyle::Dashes);
    let dashes = if has_dashes { " Validation is dashed." } else { "" };
    figure(&format!("The {title}.{dashes}{notes}"), plots::xy_chart(["step", title], all))
}
