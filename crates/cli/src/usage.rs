//! Turns a bad command line into one line: the cause, and the fix.

use std::ffi::OsString;
use std::ops::RangeInclusive;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use podrun_console::Error;

/// Parses `words`, the arguments of `command`. Exits after `--help` or `--version`.
pub fn parse<T: FromArgMatches>(command: Command, words: &[OsString]) -> Result<T, Error> {
    T::from_arg_matches(&matches(command, words)?).map_err(Error::usage)
}

/// Like [`parse`], for options that are no command by themselves.
pub fn options<T: Args>(name: &'static str, words: &[OsString]) -> Result<T, Error> {
    parse(T::augment_args(Command::new(name)), words)
}

/// Parses one command, whose name is `words[0]`. Errors and `--help` give `None`.
pub fn if_valid<T: Args>(words: &[OsString]) -> Option<T> {
    let mut matches = T::augment_args(Command::new("")).try_get_matches_from(words).ok()?;
    T::from_arg_matches_mut(&mut matches).ok()
}

/// Like [`parse`], but returns the untyped matches.
pub fn matches(command: Command, words: &[OsString]) -> Result<ArgMatches, Error> {
    let line = std::iter::once(command.get_name().into()).chain(words.iter().cloned());
    command.clone().try_get_matches_from(line).map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp
        | ErrorKind::DisplayVersion
        | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
        _ => Error::usage(in_one_line(&error, &command, words)),
    })
}

pub fn cause_of(error: &clap::Error) -> String {
    let text = error.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn in_one_line(error: &clap::Error, command: &Command, words: &[OsString]) -> String {
    let cause = cause_of(error);
    let refused = [ContextKind::InvalidArg, ContextKind::InvalidValue].map(|kind| error.get(kind));
    let program = command.get_bin_name().unwrap_or(command.get_name());
    let fix = |word: &str| match program {
        "podrun" => foreign_option_fix(word).map(String::from),
        _ => ambiguity(word, command),
    };
    if let Some(fix) = refused.into_iter().flatten().find_map(|word| fix(&word.to_string())) {
        return format!("{cause}; {fix}");
    }
    let nearest = [ContextKind::SuggestedArg, ContextKind::SuggestedSubcommand];
    if let Some(nearest) = nearest.into_iter().find_map(|kind| error.get(kind)) {
        return format!("{cause}; did you mean '{nearest}'?");
    }
    // Our own parsers name the fix.
    if error.kind() == ErrorKind::ValueValidation {
        return cause;
    }
    match words.first().and_then(|word| command.find_subcommand(word)) {
        Some(subcommand) => format!("{cause}; see `{program} {} --help`", subcommand.get_name()),
        None if program != "podrun" => format!("{cause}; see `{program} --help`"),
        None => {
            format!("{cause}; start with a command, as in `podrun run`, or see `podrun --help`")
        }
    }
}

/// The options that `word` is the start of, if there are several.
fn ambiguity(word: &str, command: &Command) -> Option<String> {
    let start = word.strip_prefix("--")?.split('=').next().filter(|start| !start.is_empty())?;
    let names = command.get_arguments().filter_map(clap::Arg::get_long);
    let names: Vec<_> = names.filter(|name| name.starts_with(start)).collect();
    (names.len() > 1).then(|| format!("it could be --{}", names.join(" or --")))
}

/// The fix for a word that belongs to torchrun or mpirun. `p` is what is left of `-np`.
fn foreign_option_fix(word: &str) -> Option<&'static str> {
    match word {
        "--nproc-per-node" | "--nproc_per_node" | "--np" | "p" => Some("podrun's option is -n"),
        "--hostfile" | "--machinefile" => Some("podrun's option is --host-file"),
        "--nnodes" | "--node-rank" | "--node_rank" | "--master-addr" | "--master_addr" => {
            Some("name the hosts with -H, and give the command once")
        }
        "--memory" | "--mem" => Some(
            "give --memory-limit for each instance, or on Kubernetes --memory-per-host for each pod",
        ),
        "-m" => Some("write `python -m MODULE`"),
        _ => None,
    }
}

/// Parses a count. Its limits are checked where they are known.
pub fn count(text: &str) -> Result<usize, &'static str> {
    text.trim().parse().map_err(|error: std::num::ParseIntError| match error.kind() {
        std::num::IntErrorKind::PosOverflow => "that is past every limit; give a smaller number",
        _ => "give a whole number, such as 2",
    })
}

/// Parses a count of at least 1.
pub fn positive(text: &str) -> Result<usize, &'static str> {
    Some(count(text)?).filter(|&count| count > 0).ok_or("give at least 1")
}

pub fn within(range: RangeInclusive<usize>, text: &str) -> Result<usize, String> {
    let fix = || format!("give a number from {} to {}", range.start(), range.end());
    count(text).ok().filter(|count| range.contains(count)).ok_or_else(fix)
}

pub fn repeats(text: &str) -> Result<usize, String> {
    within(1..=1000, text)
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match &*text.trim().to_ascii_lowercase() {
        "yes" | "1" | "on" | "true" => Ok(true),
        "no" | "0" | "off" | "false" => Ok(false),
        _ => Err("this option takes a value; give yes or no"),
    }
}

pub fn shell_words(text: &str) -> Result<Vec<String>, String> {
    shell_words::split(text).map_err(|_| "a quote is not closed; write it as for a shell".into())
}
