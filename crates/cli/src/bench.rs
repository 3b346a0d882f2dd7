//! `podrun bench`: times all-reduce of `f32` sums, in place, in ordinary buffers.
//!
//! Before each call the buffer is rewritten, as gradients are, and the instances meet at a barrier.
//! A batch's time is the mean call of the slowest instance. `bench/allreduce.c` does the same for
//! MPI.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use podrun::{Instance, Job, Op};
use podrun_launch::{Demand, Outcome};
use podrun_layout::{InstanceCount, Request};
use serde_json::json;

use crate::hosts::HostOptions;
use crate::job;
use crate::limits;
use crate::usage::refusal;

/// After one more that warms up.
const BATCHES: usize = 7;
const BATCH_BYTES: usize = 16 << 20;
const MAX_CALLS_PER_BATCH: usize = 1000;
const SIZES: (u64, u64) = (8, 16 << 30);

#[derive(Args)]
#[command(after_help = "Example: podrun bench -n 4 --max-size 1MiB")]
pub struct Options {
    /// Processes in the job; `auto` is one per core [default: one per host or slot, and at least 2]
    #[arg(short = 'n', long, value_name = "N|auto", value_parser = job::instance_count, allow_negative_numbers = true)]
    num_instances: Option<InstanceCount>,
    #[command(flatten)]
    measuring: Measuring,
    #[command(flatten)]
    hosts: HostOptions,
}

#[derive(Args)]
pub struct Measuring {
    /// The first size; each next one is twice as large
    #[arg(long, value_name = "SIZE", default_value = "8", value_parser = size)]
    min_size: usize,
    /// The largest size; each instance needs this much memory
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    max_size: usize,
    /// Print the results as JSON
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.parse().ok().map(|size: ByteSize| size.0);
    let bytes = bytes.filter(|bytes| (SIZES.0..=SIZES.1).contains(bytes) && bytes % 4 == 0);
    bytes
        .map(|bytes| bytes as usize)
        .ok_or("give a multiple of 4 bytes from 8 to 16GiB, such as 64KiB")
}

pub fn launch(options: &Options) -> Result<Outcome, Outcome> {
    let Measuring { min_size, max_size, json } = options.measuring;
    if min_size > max_size {
        return Err(refusal("--min-size is above --max-size; lower the one, or raise the other"));
    }
    let instances = options.num_instances.unwrap_or(InstanceCount::PerSlot(2));
    let request = Request::new(instances);
    let mut arguments =
        vec!["bench".into(), format!("--min-size={min_size}"), format!("--max-size={max_size}")];
    arguments.extend(json.then(|| "--json".into()));
    let hosts = options.hosts.open(podrun_launch::HostChoice::default(), false)?;
    let demand = Demand {
        request,
        hosts,
        uses_gpus: false,
        access: crate::partition::store(None)?.keeping_off(),
    };
    Ok(job::launch_ourselves(
        arguments.into_iter().map(Into::into).collect(),
        demand,
        limits::usual(),
    ))
}

/// One instance's part.
pub fn measure(options: &Measuring) -> Result<()> {
    let job = podrun::init()?;
    let (instances, kernel) = (job.num_instances(), podrun_collective::instruction_set());
    let is_first = job.instance() == Instance(0);
    if is_first && !options.json {
        println!("all-reduce of f32 sums, {instances} instances, {kernel} kernel");
        println!(
            "{:>10} {:>12} {:>12} {:>12} {:>8}",
            "size", "median us", "least us", "most us", "GB/s"
        );
    }
    let mut rows = Vec::new();
    let sizes = std::iter::successors(Some(options.min_size), |size| Some(size * 2));
    for bytes in sizes.take_while(|&size| size <= options.max_size) {
        let times = time_batches(&job, bytes)?;
        let [least, median, most] = [0, BATCHES / 2, BATCHES - 1].map(|rank| times[rank] * 1e6);
        let rate = bytes as f64 / median / 1e3;
        if is_first && !options.json {
            let size = ByteSize(bytes as u64).to_string().replace(".0 ", " ");
            println!("{size:>10} {median:>12.2} {least:>12.2} {most:>12.2} {rate:>8.2}");
        }
        rows.push(json!({
            "bytes": bytes, "median_us": median, "least_us": least, "most_us": most, "gb_per_s": rate,
        }));
    }
    match (is_first, options.json) {
        (true, true) => println!(
            "{:#}",
            json!({ "version": 1, "num_instances": instances, "kernel": kernel, "all_reduce": rows })
        ),
        (true, false) => println!("the sums are right"),
        (false, _) => {}
    }
    Ok(())
}

/// Seconds per call in each batch, sorted.
fn time_batches(job: &Job, bytes: usize) -> Result<Vec<f64>> {
    let calls = (BATCH_BYTES / bytes).clamp(1, MAX_CALLS_PER_BATCH);
    let (own, instances) = (job.instance().0 as i32, job.num_instances() as i32);
    let mut buffer = vec![0.0f32; bytes / size_of::<f32>()];
    let mut times = Vec::new();
    let mut round = 0;
    for _ in 0..=BATCHES {
        let mut spent = Duration::ZERO;
        for _ in 0..calls {
            round += 1;
            for (index, value) in buffer.iter_mut().enumerate() {
                *value = (pattern(index, round) + own) as f32;
            }
            job.barrier()?;
            let start = Instant::now();
            job.all_reduce(&mut buffer, Op::Sum)?;
            spent += start.elapsed();
        }
        times.push(spent.as_secs_f64() / calls as f64);
        let sum =
            |index| (instances * pattern(index, round) + instances * (instances - 1) / 2) as f32;
        let wrong =
            buffer.iter().enumerate().filter(|&(index, &value)| value != sum(index)).count();
        ensure!(wrong == 0, "{wrong} sums are wrong at {bytes} bytes; please report this");
    }
    times.remove(0);
    job.all_reduce(&mut times, Op::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// Small whole numbers, so that sums are exact, with no short period to hide a misplaced piece.
fn pattern(index: usize, round: u32) -> i32 {
    ((index as u32).wrapping_add(round).wrapping_mul(2_654_435_761) >> 22) as i32
}
