//! Data-parallel training that gives the same weights, bit for bit, on any layout.
//!
//! A program that uses this crate runs alone, or as several instances under `podrun run`. It takes
//! its samples from a [`DataOrder`], hands each micro-batch's gradients to [`GradientSums`], and
//! divides once. This one fits `y = 3x`:
//!
//! ```
//! use podrun::{Accumulation, BatchSize, DataOrder};
//!
//! let job = podrun::init()?;
//! let xs: Vec<f32> = (0..100).map(|index| index as f32 / 100.0).collect();
//! let order = DataOrder::new(xs.len(), BatchSize { global: 24, micro: 2 }, 7)?;
//! let mut sums = job.gradient_sums::<f32>(&[1], order.max_micro_batches(), Accumulation::Exact)?;
//!
//! let mut weight = 0.0;
//! for batch in (0..50).map(|step| order.batch(step)) {
//!     let step = sums.begin(batch.num_micro_batches())?;
//!     job.for_each_micro_batch(batch.num_micro_batches(), |_replica, index| {
//!         let inputs = batch.samples(index).map(|sample| xs[sample]);
//!         let gradient: f32 = inputs.map(|x| (weight * x - 3.0 * x) * x).sum();
//!         step.contribute(index, 0, Some(&[gradient]))
//!     })?;
//!     if let Some(&[sum]) = step.finish()?.get(0) {
//!         weight -= sum / batch.num_samples() as f32;
//!     }
//! }
//! assert!((weight - 3.0).abs() < 1e-3);
//! # Ok::<(), podrun::Error>(())
//! ```

mod checkpoint;
mod data;
mod environment;
mod exact_sum;
mod external;
mod job;
mod metric;
mod mlperf;
mod replicas;
mod shuffle;
mod strings;
mod sums;

pub use checkpoint::{CheckpointOptions, Checkpoints, Every, State};
pub use data::{Batch, BatchSize, DataOrder};
pub use job::{Job, init, init_with_replicas};
pub use metric::{Metric, Total};
pub use podrun_collective::{
    Accumulation, Element, Error, Float, Group, Op, Result, SharedBuffer, Step, Sums, bf16, f16,
};
pub use podrun_layout::{Instance, Replica};
pub use sums::GradientSums;

/// For podrun's own adapters. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::checkpoint::{
        Form, Saved, Snapshot, check_outlasts_pod, export, load, saved_steps,
    };
    pub use crate::external::{ExternalRank, external_rank};
    pub use crate::job::{messenger, regroup, report_at};
    pub use crate::metric::Metrics;
    pub use crate::shuffle::{Stream, derive};

    /// MLPerf's log.
    pub mod mlperf {
        pub use crate::mlperf::line;
    }

    /// Collectives on byte strings whose lengths differ.
    pub mod strings {
        pub use crate::strings::{all_gather, broadcast};
    }

    /// This instance's rank among those on its machine, and their number.
    pub fn local_rank(job: &crate::Job) -> (usize, usize) {
        job.local_rank
    }

    /// The instance and the shape that `podrun run` has given this process.
    pub fn launched_as() -> Option<(crate::Instance, podrun_layout::Shape)> {
        crate::environment::read().ok()?.map(|launched| (launched.instance, launched.shape))
    }

    /// The numbers of instances, replicas, devices and threads of `job`.
    pub fn shape(job: &crate::Job) -> podrun_layout::Shape {
        job.shape
    }
}
