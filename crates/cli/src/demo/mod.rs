//! `podrun demo`: launches a small training program, which uses only the public `podrun` crate.

mod digits;
mod model;
mod progress;
mod train;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use clap::Args;
use podrun_console::Error;

pub use self::train::train;
use crate::dry_run;
use crate::launching::{self, LayoutOptions};
use crate::limits::Supervision;

const MAX_EPOCHS: usize = 100_000;

#[derive(Args)]
#[command(after_help = "Example: podrun demo -n 3 -r 7")]
pub struct Options {
    #[command(flatten)]
    recipe: RecipeOptions,
    #[command(flatten)]
    layout: LayoutOptions,
    #[command(flatten)]
    supervision: Supervision,
}

#[derive(Args)]
struct RecipeOptions {
    /// Passes over the training data
    #[arg(long, value_name = "E", default_value = "30", value_parser = epochs, allow_negative_numbers = true)]
    epochs: u64,
    /// The seed of the first weights, the data order and dropout
    #[arg(long, value_name = "S", default_value = "0", value_parser = seed, allow_negative_numbers = true)]
    seed: u64,
    /// Save checkpoints here, and resume from the newest
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: Option<PathBuf>,
    /// Steps from one checkpoint to the next
    #[arg(long, value_name = "STEPS", default_value = "100", requires = "checkpoint_dir", value_parser = clap::value_parser!(u64).range(1..))]
    checkpoint_every: u64,
}

/// What each instance is told.
#[derive(Args)]
pub struct TrainOptions {
    #[command(flatten)]
    recipe: RecipeOptions,
    #[arg(long)]
    on_terminal: bool,
}

pub fn launch(options: &Options) -> Result<(), Error> {
    let Options { recipe, layout, supervision } = options;
    let RecipeOptions { epochs, seed, checkpoint_dir, checkpoint_every } = recipe;
    let resources = layout.resources(2, supervision.min_hosts, false)?;
    if layout.dry_run && resources.hosts.settings().pods.is_some() {
        return dry_run::show_manifests(&resources, &supervision.limits(), layout.json);
    } else if layout.dry_run {
        let program = launching::internal_program(Vec::new());
        return dry_run::show(&podrun_launcher::dry_run(&resources, Some(&program))?, layout.json);
    }
    let words = ["demo".into(), format!("--epochs={epochs}"), format!("--seed={seed}")];
    let mut arguments = Vec::from(words.map(OsString::from));
    if let Some(directory) = checkpoint_dir {
        arguments.push(OsString::from_iter(["--checkpoint-dir=".as_ref(), directory.as_os_str()]));
        arguments.push(format!("--checkpoint-every={checkpoint_every}").into());
    }
    // The instances write to pipes, so they cannot detect the terminal themselves.
    arguments.extend(io::stderr().is_terminal().then(|| "--on-terminal".into()));
    launching::launch_internal(arguments, resources, supervision.limits())
}

fn epochs(text: &str) -> Result<u64, String> {
    crate::usage::within(1..=MAX_EPOCHS, text).map(|epochs| epochs as u64)
}

fn seed(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| format!("give a number from 0 to {}", u64::MAX))
}
