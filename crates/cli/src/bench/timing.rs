//! Times one collective at one size.
//!
//! Before each call the buffer is rewritten, as gradients are, and the instances meet at a barrier.
//! They meet again after it, or one that shares a core would count its neighbour's rewriting. A
//! batch's time is the mean call of the slowest instance. `bench/peers/programs/` does the same for
//! the peers.

use std::ops::DerefMut;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use podrun::{Instance, Job, Op};

/// The timed batches, which follow one that warms up.
pub const BATCHES: usize = 7;
const BATCH_BYTES: usize = 16 << 20;
/// The limit is divided by the number of instances.
const MAX_CALLS_PER_BATCH: usize = 2000;
const BATCH_BARRIER_TIME: Duration = Duration::from_millis(3);
const PROBES: usize = 3;
const BARRIERS_PER_PROBE: u32 = 4;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Collective {
    AllReduce,
    /// In buffers that podrun allocates
    SharedAllReduce,
    Broadcast,
    /// The size is that of each instance's input
    AllGather,
    ReduceScatter,
    Barrier,
}

/// Seconds per call in each batch, sorted.
pub fn time_batches(job: &Job, collective: Collective, bytes: usize) -> Result<Vec<f64>> {
    let (own, instances) = (job.instance().0 as i32, job.num_instances());
    let calls = (BATCH_BYTES / bytes.max(1)).min(MAX_CALLS_PER_BATCH / instances).max(1);
    let calls = calls.min(most_calls(job)?);
    let len = bytes / size_of::<f32>();
    let mut owner: Box<dyn DerefMut<Target = [f32]>> = match collective {
        Collective::SharedAllReduce => Box::new(job.shared_buffer(len)?),
        _ => Box::new(vec![0.0; len]),
    };
    let buffer = &mut **owner;
    let mut gathered =
        vec![0.0; if collective == Collective::AllGather { instances * len } else { 0 }];
    let (mut times, mut round, mut kept) = (Vec::new(), 0, 0..len);
    for _ in 0..=BATCHES {
        let mut spent = Duration::ZERO;
        for _ in 0..calls {
            round += 1;
            for (index, value) in buffer.iter_mut().enumerate() {
                *value = (pattern(index, round) + own) as f32;
            }
            job.barrier()?;
            let start = Instant::now();
            match collective {
                Collective::AllReduce | Collective::SharedAllReduce => {
                    job.all_reduce(buffer, Op::Sum)
                }
                Collective::Broadcast => job.broadcast(buffer, Instance(0)),
                Collective::AllGather => job.all_gather(buffer, &mut gathered),
                Collective::ReduceScatter => {
                    job.reduce_scatter(buffer, Op::Sum).map(|own| kept = own)
                }
                Collective::Barrier => job.barrier(),
            }?;
            spent += start.elapsed();
            job.barrier()?;
        }
        times.push(spent.as_secs_f64() / calls as f64);
        let count = instances as i32;
        let wrong = match collective {
            Collective::Broadcast => num_wrong(buffer, round, 1, 0),
            Collective::AllGather => gathered
                .chunks(len)
                .zip(0..)
                .map(|(block, sender)| num_wrong(block, round, 1, sender))
                .sum(),
            _ => {
                let first = round + kept.start as u32;
                num_wrong(&buffer[kept.clone()], first, count, count * (count - 1) / 2)
            }
        };
        ensure!(wrong == 0, "{wrong} values are wrong at {bytes} bytes; please report this");
    }
    times.remove(0);
    job.all_reduce(&mut times, Op::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times)
}

/// Fewer calls make a batch where each takes long, as between distant hosts.
fn most_calls(job: &Job) -> Result<usize> {
    let mut least = Duration::MAX;
    for _ in 0..PROBES {
        let start = Instant::now();
        // One alone takes no time on the instance that comes last.
        (0..BARRIERS_PER_PROBE).try_for_each(|_| job.barrier())?;
        least = least.min(start.elapsed() / BARRIERS_PER_PROBE);
    }
    let mut calls = [(BATCH_BARRIER_TIME.div_duration_f64(least) as u64).max(1)];
    job.all_reduce(&mut calls, Op::Min)?;
    Ok(calls[0] as usize)
}

fn num_wrong(values: &[f32], round: u32, factor: i32, addend: i32) -> usize {
    let expected = |index| (factor * pattern(index, round) + addend) as f32;
    values.iter().enumerate().filter(|&(index, &value)| value != expected(index)).count()
}

/// Small whole numbers, so that sums are exact, with no short period to hide a misplaced piece.
fn pattern(index: usize, round: u32) -> i32 {
    ((index as u32).wrapping_add(round).wrapping_mul(2_654_435_761) >> 22) as i32
}
