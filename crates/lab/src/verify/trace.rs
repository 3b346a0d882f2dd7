//! What the Python hooks record of a run: a digest of each tensor, in each step of each instance.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::LayoutSize;
use super::framework::Framework;

/// A tensor's role in a step, in the order in which they depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// A parameter before the step.
    Start,
    /// Its gradient, as the optimizer sees it.
    Gradient,
    /// A buffer of the model.
    Buffer,
    /// A parameter after the step.
    Weight,
    /// What the optimizer keeps for a parameter.
    State,
}

/// What runs the model's copies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Wrapper {
    #[default]
    None,
    Replicas,
    Ddp,
    /// A framework's own loop, under `--exact`.
    Exact,
}

/// A count sketch: sums of a tensor's elements, with signs that look random. The distance between
/// two sketches is about that between their tensors.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Sketch {
    pub len: usize,
    pub norm: f64,
    pub sums: Vec<f64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct TraceStep {
    /// The stage, the name and the digest.
    pub tensors: Vec<(Stage, String, String)>,
    /// One for each of `tensors`, unless that holds anything but finite numbers.
    pub sketches: Vec<Option<Sketch>>,
    /// For each global generator, its seed or a digest of its state.
    pub seeds: BTreeMap<String, String>,
    pub framework: Framework,
    pub threads: Option<usize>,
    pub wrapper: Wrapper,
    /// Collective calls so far.
    pub calls: u64,
    /// Whether the program uses a library whose collective calls are not counted.
    pub has_other_collectives: bool,
}

impl TraceStep {
    pub fn sketch(&self, stage: Stage, name: &str) -> Option<&Sketch> {
        let place = self.tensors.iter().position(|one| one.0 == stage && one.1 == name)?;
        self.sketches.get(place)?.as_ref()
    }
}

#[derive(Clone, Debug)]
pub(super) struct Trace {
    pub size: LayoutSize,
    /// The steps of each instance.
    pub instances: Vec<Vec<TraceStep>>,
}

impl Trace {
    pub fn read(folder: &Path, size: LayoutSize) -> io::Result<Self> {
        let steps = |instance| match fs::read_to_string(folder.join(format!("{instance}.jsonl"))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            text => text?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect(),
        };
        Ok(Self { size, instances: (0..size.instances).map(steps).collect::<io::Result<_>>()? })
    }
}
