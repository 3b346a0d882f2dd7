//! The `podrun` command: parses, and then calls a library.

mod bench;
mod cache;
mod commands;
mod completions;
mod demo;
mod doctor;
mod dry_run;
mod exact;
mod experiment;
mod export;
mod hosts;
mod internal;
mod jobs;
mod kubernetes;
mod launching;
mod limits;
mod multi_run;
mod partition;
mod poprun;
mod profile;
mod program;
#[cfg(test)]
mod reference;
mod report;
mod resize;
mod run;
mod status;
mod stdout;
mod sweep;
mod text_file;
mod time;
mod usage;
mod verify;
mod vipu;

use std::process::ExitCode;

use podrun_console as console;

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let result = match &words[..] {
        [name, rest @ ..] if name == "internal" => internal::serve(rest),
        // Building the parsers of all commands would take a tenth of a short job's time.
        [name, ..] if name == "run" && !words.contains(&"--wait".into()) => {
            usage::if_valid(&words).map_or_else(|| commands::dispatch(words), run::run)
        }
        _ => commands::dispatch(words),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    console::print(&error.report());
    ExitCode::from(error.code)
}
