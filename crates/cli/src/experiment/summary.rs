//! What an experiment ends with: its seeds, and their mean and spread.

use podrun_lab::experiment::{Experiment, Run};
use podrun_lab::figures::{Spread, rounded};
use podrun_lab::jobs::Line;
use podrun_layout::text::counted;
use serde_json::json;

use super::plan::Plan;
use crate::stdout::table;

pub fn as_json(plan: &Plan, experiment: &Experiment, lines: &[Line]) -> String {
    let run = |run| {
        let mut entry = json!(run);
        entry["directory"] = json!(experiment.directory(run).to_string_lossy());
        entry
    };
    let all = json!({
        "version": 1,
        "name": experiment.name,
        "config": plan.training.config(),
        "layout": plan.layout,
        "commands": lines.iter().map(Line::text).collect::<Vec<_>>(),
        "runs": experiment.runs.iter().map(run).collect::<Vec<_>>(),
        "metrics": experiment.spreads(),
    });
    format!("{all:#}")
}

pub fn in_words(experiment: &Experiment) -> String {
    let of_run = |run: &Run| {
        let [result, weights] =
            [&run.result, &run.weights].map(|text| text.clone().unwrap_or_default());
        [run.seed.to_string(), result, weights, run.jobs.join(" ")]
    };
    let of_metric = |(name, all): (&str, Option<Spread>)| {
        let figures = all
            .map_or([None; 4], |all| [Some(all.mean), all.deviation, Some(all.min), Some(all.max)]);
        let [mean, deviation, min, max] = figures.map(|figure| figure.map_or("-".into(), rounded));
        let finite = format!(
            "{} of {}",
            all.map_or(0, |all| all.count),
            counted(experiment.runs.len(), "seed")
        );
        [name.escape_debug().to_string(), mean, deviation, min, max, finite]
    };
    let (spreads, heads) =
        (experiment.spreads(), ["metric", "mean", "std dev", "min", "max", "finite for"]);
    let seeds = table(["seed", "result", "weights", "jobs"], experiment.runs.iter().map(of_run));
    match spreads.is_empty() {
        true => format!("\n{seeds}"),
        false => format!("\n{seeds}\n\n{}", table(heads, spreads.into_iter().map(of_metric))),
    }
}
