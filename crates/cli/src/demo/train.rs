//! The demo's training program: what each instance runs.

use anyhow::{Result, ensure};
use podrun::{
    Accumulation, Batch, BatchSize, CheckpointOptions, Checkpoints, DataOrder, Every, GradientSums,
    Instance, Job, Metric, State,
};

use super::digits::{self, Digit};
use super::model::{LAYER_LENS, Layers, Random};
use super::progress::ProgressBar;
use super::{RecipeOptions, TrainOptions};

const BATCH_SIZE: BatchSize = BatchSize { global: 64, micro: 4 };
const PEAK_RATE: f32 = 0.1;
const MOMENTUM: f32 = 0.9;

pub fn train(options: &TrainOptions) -> Result<()> {
    let RecipeOptions { epochs, seed, .. } = options.recipe;
    let job = podrun::init()?;
    let (training, held_out) = digits::load();
    let is_first = job.instance() == Instance(0);
    if is_first {
        let (digits, instances, replicas) =
            (training.len(), job.num_instances(), job.num_replicas());
        eprintln!(
            "training on {digits} handwritten digits (instances: {instances}, replicas: {replicas})"
        );
    }

    let order = DataOrder::new(training.len(), BATCH_SIZE, seed)?;
    let mut trainer = Trainer {
        sums: job.gradient_sums(&LAYER_LENS, order.max_micro_batches(), Accumulation::Exact)?,
        weights: Layers::random(&mut Random::new(seed)),
        velocity: Layers::zeros(),
        job: &job,
        digits: &training,
    };
    let progress = ProgressBar { epochs, on_terminal: options.on_terminal };
    let steps = order.steps_per_epoch();
    let mut checkpoints = trainer.resume(&options.recipe, &order)?;
    let first = checkpoints.as_ref().map_or(0, Checkpoints::step);
    let mut loss = Metric::new();
    for step in first..epochs * steps {
        let rate = PEAK_RATE * (1.0 - step as f32 / (epochs * steps) as f32);
        let stepped = trainer.step(&order.batch(step), rate, &loss);
        trainer.or_save(&mut checkpoints, stepped)?;
        if let Some(checkpoints) = &mut checkpoints {
            checkpoints.after_step(|| trainer.state())?;
        }
        if (step + 1).is_multiple_of(steps) {
            let total = std::mem::take(&mut loss).total(&job);
            let loss = trainer.or_save(&mut checkpoints, total)?.mean();
            job.report(&[("loss", loss)])?;
            if is_first {
                progress.show((step + 1) / steps, loss);
            }
        }
    }
    checkpoints.map(|mut checkpoints| checkpoints.save(|| trainer.state())).transpose()?;

    let accuracy = evaluate(&job, &trainer.weights, &held_out)?;
    job.report(&[("accuracy", accuracy)])?;
    let hash = trainer.weights.hash();
    let mut first_hash = *hash.as_bytes();
    job.broadcast(&mut first_hash, Instance(0))?;
    ensure!(
        hash == first_hash,
        "this instance's weights differ from instance 0's; please report this"
    );
    job.barrier()?;
    if is_first {
        println!("accuracy={accuracy:.4} weights={hash}");
    }
    Ok(())
}

struct Trainer<'a> {
    job: &'a Job,
    digits: &'a [Digit],
    weights: Layers,
    velocity: Layers,
    sums: GradientSums<f32>,
}

impl Trainer<'_> {
    /// Resumes from the newest checkpoint, if there is one.
    fn resume(
        &mut self,
        recipe: &RecipeOptions,
        order: &DataOrder,
    ) -> podrun::Result<Option<Checkpoints>> {
        let Some(directory) = &recipe.checkpoint_dir else { return Ok(None) };
        let options = CheckpointOptions::default().every(Every::Steps(recipe.checkpoint_every));
        let options = options.data_order(order).setting("epochs", recipe.epochs);
        let (checkpoints, state) = Checkpoints::open(self.job, directory, options)?;
        if let Some(state) = state {
            for (layer, len) in LAYER_LENS.into_iter().enumerate() {
                self.weights.0[layer] = state.tensor(&format!("weights.{layer}"), &[len])?;
                self.velocity.0[layer] = state.tensor(&format!("velocity.{layer}"), &[len])?;
            }
        }
        Ok(Some(checkpoints))
    }

    /// If another instance has died, saves the last step before it returns that error.
    fn or_save<T>(
        &self,
        checkpoints: &mut Option<Checkpoints>,
        result: podrun::Result<T>,
    ) -> podrun::Result<T> {
        result.map_err(|error| match checkpoints {
            Some(checkpoints) => checkpoints.save_after(error, || self.state()),
            None => error,
        })
    }

    fn state(&self) -> podrun::Result<State> {
        let mut state = State::new();
        for (layer, len) in LAYER_LENS.into_iter().enumerate() {
            state.set_tensor(&format!("weights.{layer}"), &[len], &self.weights.0[layer])?;
            state.set_tensor(&format!("velocity.{layer}"), &[len], &self.velocity.0[layer])?;
        }
        Ok(state)
    }

    fn step(&mut self, batch: &Batch, rate: f32, loss: &Metric) -> podrun::Result<()> {
        let step = self.sums.begin(batch.num_micro_batches())?;
        self.job.for_each_micro_batch(batch.num_micro_batches(), |_replica, index| {
            let (mut random, mut gradient) = (Random::new(batch.seed(index)), Layers::zeros());
            for sample in batch.samples(index) {
                let digit = &self.digits[sample];
                loss.add(self.weights.learn(digit, &mut random, &mut gradient).into(), 1);
            }
            let mut layers = gradient.0.iter().enumerate();
            layers.try_for_each(|(layer, values)| step.contribute(index, layer, Some(values)))
        })?;
        let sums = step.finish()?;

        let samples = batch.num_samples() as f32;
        for (layer, (weights, velocity)) in
            self.weights.0.iter_mut().zip(&mut self.velocity.0).enumerate()
        {
            let sums = sums.get(layer).unwrap_or_default();
            for ((weight, velocity), sum) in weights.iter_mut().zip(velocity).zip(sums) {
                *velocity = MOMENTUM * *velocity + sum / samples;
                *weight -= rate * *velocity;
            }
        }
        Ok(())
    }
}

fn evaluate(job: &Job, weights: &Layers, digits: &[Digit]) -> podrun::Result<f64> {
    let (all, accuracy) = (Batch::in_order(digits.len(), BATCH_SIZE.micro)?, Metric::new());
    job.for_each_micro_batch(all.num_micro_batches(), |_replica, index| {
        for digit in all.samples(index).map(|sample| &digits[sample]) {
            accuracy.add(f64::from(weights.predict(digit) == digit.label), 1);
        }
        Ok::<_, podrun::Error>(())
    })?;
    Ok(accuracy.total(job)?.mean())
}
