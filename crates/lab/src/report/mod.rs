//! One HTML page on sweeps and runs. It loads nothing, and runs no script.

mod colours;
mod comparison;
mod plots;
mod runs;
mod sweeps;
mod times;

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::style::RGBColor;
use podrun_record::TimeSplit;
use serde_json::{Value, json};

use self::comparison::Comparison;
pub use self::runs::ReportRun;
use crate::sweep::SweepResults;

/// What a page shows.
#[derive(Default)]
pub struct HtmlReport {
    /// The sweeps, by name. Each has its own section.
    pub sweeps: BTreeMap<String, SweepResults>,
    /// The runs, which share one section.
    runs: Vec<ReportRun>,
}

impl HtmlReport {
    /// Adds `run` once, even if several directories of one experiment are named.
    pub fn add_run(&mut self, run: ReportRun) {
        if self.runs.iter().all(|other| other.record.id != run.record.id) {
            self.runs.push(run);
        }
    }

    /// The whole HTML file.
    pub fn to_html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { "podrun report" }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    @for (name, sweep) in &self.sweeps { (sweeps::section(name, sweep)) }
                    @if !self.runs.is_empty() { (runs::section(&self.runs)) }
                }
            }
        };
        page.into_string()
    }

    /// The report as JSON, without the curves.
    pub fn to_json(&self) -> Value {
        let run = |ReportRun { name, record, .. }: &ReportRun| {
            let (split, first) = (TimeSplit::of(record), &self.runs[0].record);
            let beside_first = (first.id != record.id).then(|| Comparison::new(first, record));
            json!({ "name": name, "record": record, "straggler": split.straggler(), "advice": split.advice(), "beside_first": beside_first })
        };
        json!({
            "version": 1,
            "sweeps": self.sweeps.values().map(SweepResults::to_json).collect::<Value>(),
            "runs": self.runs.iter().map(run).collect::<Value>(),
        })
    }
}

fn swatch(colour: RGBColor) -> Markup {
    html! { span.swatch style={ "background:" (colours::css(colour)) } {} }
}

fn figure(caption: &str, picture: Markup) -> Markup {
    html! { figure { figcaption { (caption) } (picture) } }
}
