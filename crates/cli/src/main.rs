//! The `podrun` command: parses, and then calls a library.

mod bench;
mod cache;
mod demo;
mod doctor;
mod dry_run;
mod hosts;
mod job;
mod jobs;
mod limits;
mod partition;
mod poprun;
mod program;
mod run;
mod status;
mod stdout;
mod usage;
mod verify;
mod vipu;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use podrun_launch::Outcome;

/// Starts a training program as many processes, and makes them train as one.
#[derive(Parser)]
#[command(name = "podrun", version, after_help = "Example: podrun run -n 2 python train.py")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program as several instances
    Run(run::Options),
    /// List jobs, or show one: for a live one, its steps, speed, memory and stacks
    Status(status::Options),
    /// Show a job's output
    Logs(jobs::LogsOptions),
    /// Stop a job as SIGTERM does, and wait until it has ended
    Stop(jobs::StopOptions),
    /// Check that a PyTorch, Keras or JAX program gives the same bits on any layout
    Verify(verify::Options),
    /// Train a small classifier as several instances, and print its accuracy and a hash of its weights
    Demo(demo::Options),
    /// Time all-reduce from 8 B to 256 MiB, and check its sums
    Bench(bench::Options),
    /// Check that hosts are fit for a job, and print a fix for each failure
    Doctor(doctor::Options),
    /// Keep devices for one user's jobs: create, list, show, resize, reset, remove
    Partition(partition::Options),
    /// Show, prune or clear the compile cache
    Cache(cache::Options),
    #[command(subcommand, hide = true)]
    Internal(Internal),
}

/// The processes that podrun starts for itself. Not for users.
#[derive(Subcommand)]
enum Internal {
    Trial,
    Store,
    Detached(Box<run::Options>),
    Demo(demo::Training),
    Bench(bench::Measuring),
    #[command(external_subcommand)]
    OfLaunch(Vec<OsString>),
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let result = match &words[..] {
        [internal, name, rest @ ..] if internal == "internal" && name == "poprun" => {
            poprun::main(rest)
        }
        [internal, name, rest @ ..] if internal == "internal" && name == "vipu" => vipu::main(rest),
        _ => {
            usage::parse::<Arguments>("podrun", &words).and_then(|parsed| carry_out(parsed.command))
        }
    };
    let outcome = result.unwrap_or_else(|refusal| refusal);
    podrun_launch::speech::say(&outcome.report());
    ExitCode::from(outcome.code)
}

fn carry_out(command: Command) -> Result<Outcome, Outcome> {
    match command {
        Command::Run(options) => run::run(options),
        Command::Status(options) => status::status(&options),
        Command::Logs(options) => jobs::logs(&options),
        Command::Stop(options) => jobs::stop(&options),
        Command::Internal(Internal::Detached(options)) => run::launch(*options),
        Command::Verify(options) => verify::verify(options),
        Command::Demo(options) => demo::launch(&options),
        Command::Bench(options) => bench::launch(&options),
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Internal(Internal::OfLaunch(words)) => Ok(podrun_launch::serve(&words)),
        Command::Partition(options) => partition::partition(options).map(done),
        Command::Cache(options) => cache::cache(&options).map(done),
        Command::Internal(Internal::Store) => {
            podrun_partitions::serve().map(done).map_err(|error| failed(error.into()))
        }
        Command::Internal(Internal::Trial) => verify::trial(),
        Command::Internal(Internal::Demo(training)) => {
            demo::train(&training).map(done).map_err(failed)
        }
        Command::Internal(Internal::Bench(measuring)) => {
            bench::measure(&measuring).map(done).map_err(failed)
        }
    }
}

fn done((): ()) -> Outcome {
    Outcome::default()
}

/// An instance only says what it saw. The launcher names the cause.
fn failed(error: anyhow::Error) -> Outcome {
    Outcome { code: 1, details: vec![error.to_string()], ..Outcome::default() }
}
