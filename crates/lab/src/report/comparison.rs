//! What differs between two runs, and whether their weights are the same. Pure.

use std::collections::BTreeSet;

use maud::{Markup, html};
use podrun_record::Record;
use serde::Serialize;

/// A run beside the report's first.
#[derive(Serialize)]
pub struct Comparison {
    /// Each subject, with the first run's value and this one's.
    differences: Vec<[String; 3]>,
    weights: Weights,
}

/// Only the steps at which both runs have a checksum can be compared.
#[derive(Debug, PartialEq, Serialize)]
struct Weights {
    /// The last step after which they are the same, before any difference.
    same_until: Option<u64>,
    differ_at: Option<u64>,
}

impl Comparison {
    pub fn new(first: &Record, other: &Record) -> Self {
        let facts = |record: &Record| {
            let layout = record.layout;
            [
                ("instances", layout.instances.to_string()),
                ("replicas", layout.replicas.to_string()),
                ("devices per replica", layout.devices_per_replica.to_string()),
                ("threads per replica", layout.threads_per_replica.to_string()),
                ("hosts", record.hosts.len().to_string()),
                ("variables", record.variables.join(" ")),
                ("directory", record.directory.clone()),
                ("commit", record.git_commit.clone().unwrap_or_default()),
            ]
        };
        let [ours, theirs] =
            [(first, other), (other, first)].map(|(a, b)| only_in(&a.command, &b.command));
        let mut differences = vec![["command".into(), ours, theirs]];
        differences.extend(
            facts(first)
                .into_iter()
                .zip(facts(other))
                .map(|((name, a), (_, b))| [name.into(), a, b]),
        );
        for name in BTreeSet::from_iter(first.versions.keys().chain(other.versions.keys())) {
            let version = |record: &Record| record.versions.get(name).cloned().unwrap_or_default();
            differences.push([name.clone(), version(first), version(other)]);
        }
        differences.retain(|[_, a, b]| a != b);
        Self { differences, weights: Weights::new(first, other) }
    }

    pub fn to_html(&self, names: [&str; 2]) -> Markup {
        html! {
            h3 { (names[1]) " beside " (names[0]) }
            p { (self.weights.sentence()) " A sample of each weight's elements is compared." }
            @if self.differences.is_empty() {
                p { "Their commands, versions and layouts are the same." }
            } @else {
                table {
                    tr { th { "differs" } @for name in names { th { (name) } } }
                    @for row in &self.differences { tr { @for cell in row { td { (cell) } } } }
                }
            }
        }
    }
}

/// Returns the words of `own` that `other` lacks, each value with its option. If only their order
/// differs, returns all.
fn only_in(own: &[String], other: &[String]) -> String {
    let is_value = |before: &String, word: &String| {
        before.starts_with('-') && !before.contains('=') && !word.starts_with("--")
    };
    let [ours, theirs] = [own, other].map(|words| Vec::from_iter(words.chunk_by(is_value)));
    let [only_ours, only_theirs] = [(&ours, &theirs), (&theirs, &ours)]
        .map(|(a, b)| Vec::from_iter(a.iter().filter(|it| !b.contains(it)).flat_map(|it| *it)));
    if only_ours.is_empty() && only_theirs.is_empty() {
        shell_words::join(own)
    } else {
        shell_words::join(only_ours)
    }
}

impl Weights {
    fn new(first: &Record, other: &Record) -> Self {
        let shared = first
            .weights
            .iter()
            .filter_map(|(step, sum)| Some((*step, sum == other.weights.get(step)?)));
        let same_until =
            shared.clone().take_while(|&(_, is_same)| is_same).last().map(|(step, _)| step);
        Self {
            same_until,
            differ_at: shared.filter(|(_, is_same)| !is_same).map(|(step, _)| step).next(),
        }
    }

    fn sentence(&self) -> String {
        match (self.same_until, self.differ_at) {
            (None, None) => {
                "Their weights cannot be compared, since no step has a checksum in both.".into()
            }
            (Some(same), None) => format!(
                "Their weights are the same up to step {same}, the last that both have checked."
            ),
            (None, Some(0)) => "Their weights differ from the start.".into(),
            (None, Some(step)) => {
                format!("Their weights differ after step {step}, the first that both have checked.")
            }
            (Some(same), Some(step)) if step == same + 1 => {
                format!("Their weights part in step {step}.")
            }
            (Some(same), Some(step)) => {
                format!("Their weights are the same after step {same}, and part by step {step}.")
            }
        }
    }
}
