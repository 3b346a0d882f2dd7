//! The `podrun` command: parses, and then calls a library.

mod bench;
mod cache;
mod demo;
mod doctor;
mod dry_run;
mod experiment;
mod hosts;
mod job;
mod jobs;
mod limits;
mod partition;
mod poprun;
mod program;
mod report;
mod run;
mod series;
mod status;
mod stdout;
mod sweep;
mod time;
mod usage;
mod verify;
mod vipu;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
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
    /// Write one HTML file on sweeps and runs
    Report(report::Options),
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
    Job,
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
        // To build the parsers of all commands would take a tenth of a short job's time.
        [internal, name] if internal == "internal" && name == "agent" => {
            Ok(podrun_launch::serve(&words[1..]))
        }
        [name, ..] if name == "run" => {
            usage::if_valid(&words).map_or_else(|| parse_and_carry_out(words), run::run)
        }
        _ => parse_and_carry_out(words),
    };
    let outcome = result.unwrap_or_else(|refusal| refusal);
    podrun_launch::speech::say(&outcome.report());
    ExitCode::from(outcome.code)
}

fn parse_and_carry_out(mut words: Vec<OsString>) -> Result<Outcome, Outcome> {
    let commands = series::commands();
    let is_named =
        |command: &&clap::Command| words.first().is_some_and(|word| word == command.get_name());
    let of_series = commands.iter().find(is_named);
    if let Some(command) = of_series {
        let rest = series::respelled(command, &words.split_off(1));
        words.extend(rest);
    }
    let matches = usage::matches(Arguments::command().subcommands(&commands), "podrun", &words)?;
    let Some((command, (name, own))) = of_series.zip(matches.subcommand()) else {
        return carry_out(Arguments::from_arg_matches(&matches).map_err(usage::refusal)?.command);
    };
    let typed = series::Given::of(command, own)?;
    match name {
        "experiment" => experiment::experiment(typed),
        "time" => time::time(typed),
        _ => sweep::sweep(typed),
    }
}

fn carry_out(command: Command) -> Result<Outcome, Outcome> {
    match command {
        Command::Run(options) => run::run(options),
        Command::Status(options) => status::status(&options),
        Command::Logs(options) => jobs::logs(&options),
        Command::Stop(options) => jobs::stop(&options),
        Command::Internal(Internal::Detached(options)) => run::launch(*options),
        Command::Verify(options) => verify::verify(options),
        Command::Report(options) => report::report(&options).map(done),
        Command::Internal(Internal::Job) => series::job(),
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
