//! The options for the program's training: to make another framework's exact, to shard it, and
//! to audit it.

use std::ffi::OsString;

use clap::Args;
use podrun_console::Error;
use podrun_layout::variables;

use crate::usage;

#[derive(Args)]
pub struct ExactOptions {
    /// Give a script for Transformers, Lightning or Accelerate the same bits on any layout
    #[arg(long)]
    pub exact: bool,
    /// Samples in a step, over all instances [default: what the script means on the first start's]
    #[arg(long, value_name = "SAMPLES", requires = "exact", value_parser = usage::positive, allow_negative_numbers = true)]
    global_batch_size: Option<usize>,
    /// The script's own batch size, if it asks for the number of processes before it has a loader
    #[arg(long, value_name = "SAMPLES", requires = "global_batch_size", value_parser = usage::positive, allow_negative_numbers = true)]
    micro_batch_size: Option<usize>,
    /// Split a PyTorch model's state among the instances; each level includes those before it
    #[arg(long, value_name = "LEVEL", value_parser = ["optimizer", "gradients", "weights"])]
    shard: Option<String>,
    /// Compute this share of the micro-batches again on another instance, to find a faulty device
    #[arg(long, value_name = "FRACTION", value_parser = fraction, allow_negative_numbers = true)]
    pub audit: Option<f64>,
}

impl ExactOptions {
    /// The variables that tell the adapters of these options.
    pub fn variables(&self) -> Result<Vec<(OsString, OsString)>, Error> {
        if let Some((global, micro)) = self.global_batch_size.zip(self.micro_batch_size)
            && global % micro != 0
        {
            return Err(Error::usage(format!(
                "--micro-batch-size {micro} does not divide --global-batch-size {global}; give a \
                 multiple of {micro}"
            )));
        }
        let all = [
            (variables::EXACT, self.exact.then_some(1)),
            (variables::GLOBAL_BATCH_SIZE, self.global_batch_size),
            (variables::MICRO_BATCH_SIZE, self.micro_batch_size),
        ];
        let set = all.into_iter().filter_map(|(name, value)| Some((name, value?.to_string())));
        let set = set.chain(self.shard.clone().map(|level| (variables::SHARD, level)));
        let set = set.chain(self.audit.map(|share| (variables::AUDIT, share.to_string())));
        Ok(set.map(|(name, value)| (name.into(), value.into())).collect())
    }
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|&share| share > 0.0 && share <= 1.0);
    share.ok_or("give a number above 0 and up to 1, such as 0.01")
}
