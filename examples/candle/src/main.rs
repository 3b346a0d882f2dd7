//! Trains a candle model on handwritten digits, to the same weights on any layout.
//!
//! With `--plain` it adds gradients up in the usual way, and the weights then follow the layout.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{D, Device, Module, Tensor, Var};
use candle_nn::{AdamW, Linear, Optimizer, loss};
use podrun::{Accumulation, Batch, BatchSize, DataOrder, Instance, Metric};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const SEED: u64 = 0;
const EPOCHS: u64 = 6;
const BATCH_SIZE: BatchSize = BatchSize { global: 48, micro: 8 };

/// 64 pixels from 0 to 16, and then the digit.
type Row = Vec<u32>;

fn main() -> Result<()> {
    let accumulation = match &std::env::args_os().collect::<Vec<_>>()[1..] {
        [] => Accumulation::Exact,
        [option] if option == "--plain" => Accumulation::Plain,
        _ => anyhow::bail!("the only option is --plain"),
    };
    // candle would size its pools by the cores, and sums differ with the number of threads.
    let threads = std::env::var_os("PODRUN_THREADS_PER_REPLICA").unwrap_or("1".into());
    // SAFETY: no other thread runs yet; `init` may start some.
    unsafe { std::env::set_var("RAYON_NUM_THREADS", threads) };
    let job = podrun::init()?;

    let rows = include_str!("../../../crates/cli/data/digits.csv").lines();
    let rows = rows.map(|row| row.split(',').map(str::parse).collect());
    let rows = rows.collect::<Result<Vec<Row>, _>>()?;
    let (training, held_out) = rows.split_at(1500);

    // The last layer first, as the backward pass goes. Every instance draws the same values.
    let mut random = StdRng::seed_from_u64(SEED);
    let mut vars = Vec::new();
    for shape in [&[10, 32][..], &[10], &[32, 64], &[32]] {
        let values = (0..shape.iter().product()).map(|_| random.random_range(-0.2..0.2f32));
        vars.push(Var::from_vec(values.collect(), shape, &Device::Cpu)?);
    }
    let layer = |at: usize| Linear::new((*vars[at]).clone(), Some((*vars[at + 1]).clone()));
    let model = |images: &Tensor| layer(0).forward(&layer(2).forward(images)?.relu()?);
    let mut optimizer = AdamW::new_lr(vars.clone(), 0.01)?;

    let order = DataOrder::new(training.len(), BATCH_SIZE, SEED)?;
    let lens: Vec<_> = vars.iter().map(|var| var.elem_count()).collect();
    let mut sums = job.gradient_sums(&lens, order.max_micro_batches(), accumulation)?;
    for batch in (0..EPOCHS * order.steps_per_epoch()).map(|step| order.batch(step)) {
        let step = sums.begin(batch.num_micro_batches())?;
        job.for_each_micro_batch(batch.num_micro_batches(), |_replica, index| {
            let (images, labels) = tensors(training, &batch, index)?;
            let mean_loss = loss::cross_entropy(&model(&images)?, &labels)?;
            let gradients = (mean_loss * labels.elem_count() as f64)?.backward()?;
            for (parameter, var) in vars.iter().enumerate() {
                let values = gradients.get(var).map(flat).transpose()?;
                step.contribute(index, parameter, values.as_deref())?;
            }
            anyhow::Ok(())
        })?;

        let (sums, mut means) = (step.finish()?, GradStore::default());
        for (parameter, var) in vars.iter().enumerate() {
            let Some(sum) = sums.get(parameter) else { continue };
            let sum = Tensor::from_slice(sum, var.shape(), &Device::Cpu)?;
            means.insert(var, (sum / batch.num_samples() as f64)?);
        }
        optimizer.step(&means)?;
    }

    let (all, accuracy) = (Batch::in_order(held_out.len(), BATCH_SIZE.micro)?, Metric::new());
    job.for_each_micro_batch(all.num_micro_batches(), |_replica, index| {
        let (images, labels) = tensors(held_out, &all, index)?;
        let hits = model(&images)?.argmax(D::Minus1)?.eq(&labels)?.to_vec1::<u8>()?;
        hits.into_iter().for_each(|hit| accuracy.add(hit.into(), 1));
        anyhow::Ok(())
    })?;
    let accuracy = accuracy.total(&job)?.mean();

    if job.instance() == Instance(0) {
        let mut hash = blake3::Hasher::new();
        for var in &vars {
            flat(var)?.iter().for_each(|weight| _ = hash.update(&weight.to_le_bytes()));
        }
        println!("accuracy={accuracy:.4} weights={}", hash.finalize());
    }
    Ok(())
}

/// The images and labels of one micro-batch.
fn tensors(rows: &[Row], batch: &Batch, index: usize) -> Result<(Tensor, Tensor)> {
    let rows = batch.samples(index).map(|sample| &rows[sample]).collect::<Vec<_>>();
    let pixels = rows.iter().flat_map(|row| &row[..64]).map(|&pixel| pixel as f32 / 16.0);
    let images = Tensor::from_vec(pixels.collect(), (rows.len(), 64), &Device::Cpu)?;
    Ok((images, Tensor::from_iter(rows.iter().map(|row| row[64]), &Device::Cpu)?))
}

fn flat(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}
