//! Finds where a run first differs, between its instances or from the first run, and why.

use std::collections::HashSet;

use serde::Serialize;

use super::framework::{ApiNames, Framework};
use super::trace::{Stage, Trace, TraceStep, Wrapper};

const DDP: &str = "DistributedDataParallel is not exact across layouts: its batch, its order of \
    additions and its batch-norm statistics follow the number of instances; for the same bits, \
    give --exact to a script for Transformers, Lightning or Accelerate, or else train with \
    podrun.torch.Loader and podrun.torch.Replicas";
const EXACT: &str = "the loss depends on something that --exact does not join: the rank, \
    WORLD_SIZE or torch.distributed's size, or what the data set, the collator or the model keeps \
    between micro-batches; compute it from the step's number and the micro-batch alone";

/// Why a program does not give the same bits.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Difference {
    /// The first step that differs, counted from 1.
    pub step: usize,
    /// The first tensor that differs in it. `None` if the fault lies in no tensor.
    pub tensor: Option<TensorId>,
    /// An estimate of the difference's norm over the tensor's. `None` if they cannot be subtracted.
    pub relative_size: Option<f64>,
    /// What was compared, in words.
    pub between: String,
    /// The likely cause, and its fix.
    pub cause: String,
}

/// A tensor in a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct TensorId {
    /// The tensor's role in the step.
    pub stage: Stage,
    /// Its name in the model.
    pub name: String,
}

struct Divergence {
    /// The step, counted from 0.
    step: usize,
    /// `None` if only one side made this step.
    tensor: Option<TensorId>,
    relative_size: Option<f64>,
}

impl Divergence {
    fn in_no_tensor(step: usize) -> Self {
        Self { step, tensor: None, relative_size: None }
    }

    fn stage(&self) -> Option<Stage> {
        self.tensor.as_ref().map(|tensor| tensor.stage)
    }

    fn order(&self) -> (usize, Option<Stage>) {
        (self.step, self.stage())
    }

    fn explained(self, between: String, cause: String) -> Difference {
        let Self { step, tensor, relative_size } = self;
        Difference { step: step + 1, tensor, relative_size, between, cause }
    }
}

/// Compares the last of `runs` with itself and with the first. The second repeats the first.
pub(super) fn find_difference(runs: &[Trace]) -> Option<Difference> {
    let (first, run) = (runs.first()?, runs.last()?);
    let of_peer = |(peer, steps): (usize, &Vec<TraceStep>)| {
        Some((peer, first_difference(&run.instances[0], steps)?))
    };
    let inside = run.instances.iter().enumerate().filter_map(of_peer);
    let inside = inside.min_by_key(|(_, found)| found.order());
    let across = first_difference(&first.instances[0], &run.instances[0]);
    let diagnosis = Diagnosis { first, repeat: runs.get(1), run };
    match (inside, across) {
        (Some((peer, found)), across)
            if across.as_ref().is_none_or(|across| found.order() <= across.order()) =>
        {
            let cause = diagnosis.between_instances(&found);
            Some(found.explained(format!("instances 0 and {peer} on {}", run.size), cause))
        }
        (_, Some(found)) if runs.len() == 2 => {
            let cause = diagnosis.between_repeats(&found);
            Some(found.explained(format!("two runs on {}", run.size), cause))
        }
        (_, Some(found)) => {
            let cause = diagnosis.between_layouts(&found);
            Some(found.explained(format!("{} and {}", first.size, run.size), cause))
        }
        (_, None) => diagnosis.never_communicates().then(|| {
            let cause = format!(
                "each instance trains the whole model on its own, so their bits agree, and nothing \
                 is gained; the gradients are never reduced, which {} does",
                diagnosis.api_names().reducer
            );
            Divergence::in_no_tensor(0).explained(format!("the instances on {}", run.size), cause)
        }),
    }
}

fn first_difference(ours: &[TraceStep], theirs: &[TraceStep]) -> Option<Divergence> {
    fn digests(step: &TraceStep) -> HashSet<(Stage, &str, &str)> {
        step.tensors.iter().map(|(stage, name, digest)| (*stage, &**name, &**digest)).collect()
    }
    let missing_from = |step: &TraceStep, other: &TraceStep| {
        let known = digests(other);
        let mut tensors = step.tensors.iter();
        let (stage, name, _) =
            tensors.find(|(stage, name, digest)| !known.contains(&(*stage, name, digest)))?;
        Some(TensorId { stage: *stage, name: name.clone() })
    };
    let in_step = |(step, (one, two))| {
        let sides = [missing_from(one, two), missing_from(two, one)].into_iter().flatten();
        let tensor = sides.min_by_key(|tensor| tensor.stage)?;
        let relative_size = relative_size(one, two, &tensor);
        Some(Divergence { step, tensor: Some(tensor), relative_size })
    };
    let shorter = Divergence::in_no_tensor(ours.len().min(theirs.len()));
    let mut steps = ours.iter().zip(theirs).enumerate();
    steps.find_map(in_step).or((ours.len() != theirs.len()).then_some(shorter))
}

fn relative_size(one: &TraceStep, two: &TraceStep, tensor: &TensorId) -> Option<f64> {
    let (one, two) =
        (one.sketch(tensor.stage, &tensor.name)?, two.sketch(tensor.stage, &tensor.name)?);
    let squares = one.sums.iter().zip(&two.sums).map(|(left, right)| (left - right).powi(2));
    let size = squares.sum::<f64>().sqrt() / one.norm.max(two.norm);
    (one.len == two.len && size > 0.0).then_some(size)
}

struct Diagnosis<'a> {
    first: &'a Trace,
    repeat: Option<&'a Trace>,
    run: &'a Trace,
}

impl Diagnosis<'_> {
    fn between_instances(&self, found: &Divergence) -> String {
        let ApiNames { broadcaster, reducer, .. } = self.api_names();
        let cause = match (self.origin(found), self.wrapper()) {
            (None, _) => "the instances make different numbers of steps; all must make every step",
            (Some(Stage::Start), Wrapper::None | Wrapper::Ddp) if found.step == 0 => {
                let fix = format!("{broadcaster} gives all of them the weights of instance 0");
                return match self.seeded_by_instance() {
                    Some(cause) => format!("{cause}; {fix}"),
                    None => format!("the instances start from different weights; {fix}"),
                };
            }
            (Some(Stage::Gradient), Wrapper::None) => {
                return format!(
                    "the gradients are never reduced, so each instance trains a model of its own; \
                     compute them with {reducer}"
                );
            }
            (Some(Stage::Buffer), Wrapper::Ddp) => DDP,
            (Some(Stage::Buffer), _) => {
                "the forward pass changes this buffer, and it is not combined across replicas; \
                 update it after the step, from values that all instances share"
            }
            (Some(stage), _) => {
                let fallback = match stage {
                    Stage::Gradient if found.stage() == Some(stage) => {
                        "each instance changes the gradients on its own, as by a `backward` that \
                         bypasses the reduction"
                    }
                    Stage::Start => {
                        "an instance changes the weights on its own, between steps or in the \
                         forward pass"
                    }
                    _ => "the optimizer's settings, such as its rate, differ between instances",
                };
                return self.seeded_by_instance().unwrap_or_else(|| fallback.into());
            }
        };
        cause.into()
    }

    fn between_repeats(&self, found: &Divergence) -> String {
        let unseeded = differing_seeds(first_step(self.first), first_step(self.run));
        let is_start = found.order() == (0, Some(Stage::Start));
        let resumes = "the second run may have resumed from what the first one saved, so give each \
            its own folder by {checkpoint_dir} in an argument";
        let ApiNames { name, seeder, .. } = self.api_names();
        match &unseeded[..] {
            all if all.contains(&name) => {
                format!("the program does not seed {name}; call {seeder} first")
            }
            _ if is_start || found.tensor.is_none() => {
                format!("{resumes}; or the weights come from a generator that is not seeded")
            }
            [] => "something is random that no global seed reaches: a generator of the program's \
                own, the clock, the order of a set or of a folder, or a kernel that is not \
                deterministic"
                .into(),
            some => format!(
                "the program does not seed {}; seed all that it draws from, its own generators too",
                some.join(" and ")
            ),
        }
    }

    fn between_layouts(&self, found: &Divergence) -> String {
        if let Some(cause) = self.seeded_by_instance() {
            return cause;
        }
        let threads = [self.first, self.run].map(|run| first_step(run)?.threads);
        let ApiNames { trainer, set_up, .. } = self.api_names();
        match (self.origin(found), self.wrapper(), threads) {
            (None | Some(Stage::Gradient | Stage::Buffer), Wrapper::Ddp, _) => DDP.into(),
            (Some(Stage::Weight | Stage::State), ..) => {
                "the optimizer's settings follow the layout, such as a rate that is scaled by the \
                 number of instances; the global batch stays the same, so they should too"
                    .into()
            }
            (Some(Stage::Buffer), ..) => "the forward pass changes this buffer, and it is not \
                combined across replicas; update it after the step"
                .into(),
            (None, ..) => "the number of steps follows the layout; fix the global batch".into(),
            (Some(Stage::Gradient), Wrapper::Exact, _) => EXACT.into(),
            (Some(Stage::Gradient), Wrapper::None, _) => {
                format!(
                    "the batch or the order of additions follows the layout; train with {trainer}"
                )
            }
            (_, _, [Some(one), Some(two)]) if one != two => format!(
                "PyTorch ran with {one} and with {two} threads, which sum in different orders; \
                 leave the count as podrun.torch.init sets it"
            ),
            (_, _, [Some(_), _]) if self.run.size.instances == self.first.size.instances => {
                "an instance's replicas run on threads, and may share something that the forward \
                 pass writes; try Replicas(model, concurrent=False)"
                    .into()
            }
            _ => format!(
                "something follows the layout: a batch size, a stream or a generator that is made \
                from the instance's number or the count of instances or replicas, state that the \
                model keeps between micro-batches, accumulation=\"plain\", or tensors computed \
                before {set_up} fixed the thread count"
            ),
        }
    }

    /// Blames a generator whose seed is the same in two runs, but differs between two instances.
    fn seeded_by_instance(&self) -> Option<String> {
        let unseeded = differing_seeds(first_step(self.first), first_step(self.repeat?));
        let peers = self.run.instances.iter();
        let mut differing =
            peers.flat_map(|peer| differing_seeds(first_step(self.run), peer.first()));
        let name = differing.find(|name| !unseeded.contains(name))?;
        Some(format!("the program seeds {name} by instance; give every instance the same seed"))
    }

    /// The stage where the difference may have begun, since not every recorder sees every stage.
    fn origin(&self, found: &Divergence) -> Option<Stage> {
        let tensors = first_step(self.run).map_or(&[][..], |step| &step.tensors);
        let sees = |wanted| tensors.iter().any(|(stage, ..)| *stage == wanted);
        match found.stage()? {
            Stage::Buffer | Stage::Weight if !sees(Stage::Gradient) => Some(Stage::Gradient),
            Stage::Start if found.step > 0 && !sees(Stage::Weight) => Some(Stage::Weight),
            stage => Some(stage),
        }
    }

    fn api_names(&self) -> ApiNames {
        first_step(self.run).map_or(Framework::default(), |step| step.framework).api_names()
    }

    fn wrapper(&self) -> Wrapper {
        first_step(self.run).map(|step| step.wrapper).unwrap_or_default()
    }

    fn never_communicates(&self) -> bool {
        let (steps, is_alone) = (&self.run.instances[0], self.run.size.instances == 1);
        let before = if steps.len() > 1 { steps[0].calls } else { 0 };
        let is_silent = |last: &TraceStep| last.calls == before && !last.has_other_collectives;
        !is_alone && steps.last().is_some_and(is_silent)
    }
}

fn first_step(run: &Trace) -> Option<&TraceStep> {
    run.instances[0].first()
}

fn differing_seeds<'a>(one: Option<&'a TraceStep>, two: Option<&TraceStep>) -> Vec<&'a str> {
    let (Some(one), Some(two)) = (one, two) else { return Vec::new() };
    let differing = one.seeds.iter().filter(|&(name, seed)| two.seeds.get(name) != Some(seed));
    differing.map(|(name, _)| name.as_str()).collect()
}
