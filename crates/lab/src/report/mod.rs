//! One HTML page on sweeps and runs. It loads nothing, and runs no script.

mod colours;
mod of_runs;
mod of_sweep;
mod plots;
mod straggler;

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde_json::{Value, json};

pub use self::of_runs::Run;
use crate::sweep::Results;

/// What a page shows.
#[derive(Default)]
pub struct Report {
    /// By name. Each has a section.
    pub sweeps: BTreeMap<String, Results>,
    /// They share one.
    runs: Vec<Run>,
}

impl Report {
    /// Unless it is there already, as when several directories of one experiment are named.
    pub fn add_run(&mut self, run: Run) {
        if self.runs.iter().all(|other| other.record.id != run.record.id) {
            self.runs.push(run);
        }
    }

    /// The whole file.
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
                    @for (name, sweep) in &self.sweeps { (of_sweep::section(name, sweep)) }
                    @if !self.runs.is_empty() { (of_runs::section(&self.runs)) }
                }
            }
        };
        page.into_string()
    }

    /// The same for a script, without the curves.
    pub fn to_json(&self) -> Value {
        let run = |Run { name, record, .. }: &Run| json!({ "name": name, "record": record, "straggler": straggler::find(record) });
        json!({
            "version": 1,
            "sweeps": self.sweeps.values().map(Results::to_json).collect::<Value>(),
            "runs": self.runs.iter().map(run).collect::<Value>(),
        })
    }
}

fn figure(caption: &str, picture: Markup) -> Markup {
    html! { figure { figcaption { (caption) } (picture) } }
}
