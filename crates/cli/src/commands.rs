//! The commands of `podrun`, and which module carries each out.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser};
use podrun_console::Error;

use crate::multi_run::settings_file;
use crate::{
    bench, cache, completions, demo, doctor, experiment, export, jobs, multi_run, partition,
    profile, report, resize, run, status, sweep, time, usage, verify,
};

/// Starts a training program as many processes, and makes them train as one.
#[derive(Parser)]
#[command(name = "podrun", version, after_help = "Example: podrun run -n 2 python train.py")]
enum Command {
    /// Run a program as several instances
    Run(run::Options),
    /// List jobs, or show one: for a live one, its steps, speed, memory and stacks
    Status(status::Options),
    /// Show a job's output
    Logs(jobs::LogsOptions),
    /// Stop a job as SIGTERM does, and wait until it has ended
    Stop(jobs::StopOptions),
    /// Move a running job to other instances or hosts, without the loss of a step
    Resize(resize::Options),
    /// Record a few steps of a running job, as one Perfetto trace of all instances
    Profile(profile::Options),
    /// Check that a PyTorch, Keras or JAX program gives the same bits on any layout
    Verify(verify::Options),
    /// Write a checkpoint's model as safetensors, for `from_pretrained` or `load_state_dict`
    Export(export::Options),
    /// Write one HTML file on sweeps and runs
    Report(report::Options),
    /// Train a small classifier as several instances, and print its accuracy and a hash of its weights
    Demo(demo::Options),
    /// Time a collective from 8 B to 256 MiB, and check its results
    Bench(bench::Options),
    /// Check that hosts are fit for a job, and print a fix for each failure
    Doctor(doctor::Options),
    /// Keep devices for one user's jobs: create, list, show, resize, reset, remove
    Partition(partition::Options),
    /// Show, prune or clear the compile cache
    Cache(cache::Options),
    /// Print a script with which a shell completes commands and options
    Completions(completions::Options),
}

/// These commands take further options from a settings file, so each parses its own.
fn multi_run_commands() -> [clap::Command; 3] {
    [experiment::Options::command(), time::Options::command(), sweep::Options::command()]
}

pub fn parser() -> clap::Command {
    Command::command().subcommands(multi_run_commands())
}

pub fn dispatch(mut words: Vec<OsString>) -> Result<(), Error> {
    let is_named =
        |command: &clap::Command| words.first().is_some_and(|word| word == command.get_name());
    let multi_run_command = multi_run_commands().into_iter().find(is_named);
    let parser = parser();
    if let Some(command) = words.first().and_then(|name| parser.find_subcommand(name)) {
        let rest = multi_run::normalize_arguments(command, &words.split_off(1));
        words.extend(rest);
    }
    let matches = usage::matches(parser, &words)?;
    if let Some((command, (name, own))) = multi_run_command.zip(matches.subcommand()) {
        let mut typed = multi_run::RawOptions::from_matches(&command, own)?;
        let named = typed.0.remove("settings").and_then(|mut values| values.pop());
        let file = settings_file::read(named.as_deref(), &command, &multi_run_commands());
        let merged = typed.clone().over(file.map_err(Error::usage)?, &command);
        return match name {
            "experiment" => experiment::experiment(typed, merged),
            "time" => time::time(&merged),
            _ => sweep::sweep(&typed, merged),
        };
    }

    match Command::from_arg_matches(&matches).map_err(Error::usage)? {
        Command::Run(options) => run::run(options),
        Command::Status(options) => status::status(&options),
        Command::Logs(options) => jobs::logs(&options),
        Command::Stop(options) => jobs::stop(&options),
        Command::Resize(options) => resize::resize(options),
        Command::Profile(options) => profile::profile(options),
        Command::Verify(options) => verify::verify(options),
        Command::Export(options) => export::export(&options),
        Command::Report(options) => report::report(&options),
        Command::Demo(options) => demo::launch(&options),
        Command::Bench(options) => bench::launch(&options),
        Command::Doctor(options) => doctor::doctor(&options),
        Command::Partition(options) => partition::partition(options),
        Command::Cache(options) => cache::cache(&options),
        Command::Completions(options) => completions::completions(&options, self::parser()),
    }
}
