//! `podrun.toml`: a table for each command, whose keys are its options. Keys above the first table
//! are for each command that has them.

use std::ops::Range;
use std::path::Path;

use clap::error::{ContextKind, ErrorKind as Flaw};
use clap::{Arg, ArgAction, Command};
use podrun_layout::text::option_name;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use super::given::{Given, PROGRAM, key};
use crate::{text_file, usage};

const USUAL: &str = "podrun.toml";
const VERSION: &str = "1";
const MAX_MIB: u64 = 1;
/// They say what to do this once.
const ONLY_TYPED: [&str; 5] = ["settings", "resume", "replay", "dry-run", "fresh"];

/// Where it is in the text, and what is wrong.
type Mistake = (Range<usize>, String);

pub fn read(named: Option<&str>, command: &Command) -> Result<Given, String> {
    let path = named.unwrap_or(USUAL);
    if named.is_none() && !Path::new(USUAL).exists() {
        return Ok(Given::default());
    }
    let text = text_file::read(path.as_ref(), MAX_MIB)?.replace('\u{a0}', " ");
    parse(&text, command).map_err(|(span, why)| {
        let line = 1 + text.bytes().take(span.start).filter(|&byte| byte == b'\n').count();
        format!("{path}, line {line}: {why}")
    })
}

fn parse(text: &str, own: &Command) -> Result<Given, Mistake> {
    let file = DeTable::parse(text).map_err(|error| {
        (error.span().unwrap_or_default(), format!("{}; write name = \"value\"", error.message()))
    })?;
    let (commands, mut general, mut special) =
        (super::commands(), Given::default(), Given::default());
    for (name, value) in in_order(file.get_ref()) {
        let (span, name) = (name.span(), option_name(name.get_ref()));
        match (value.get_ref(), commands.iter().find(|command| command.get_name() == name)) {
            (DeValue::Table(table), Some(command)) => {
                let mut of_another = Given::default();
                let given = if name == own.get_name() { &mut special } else { &mut of_another };
                for (name, value) in in_order(table) {
                    add(given, command, &option_name(name.get_ref()), value.get_ref())
                        .map_err(|why| (name.span(), why))?;
                }
            }
            (DeValue::Table(_), None) => {
                return Err((
                    span,
                    format!("[{name}] is no command; write [experiment], [time] or [sweep]"),
                ));
            }
            (value, _) if name == "version" => {
                if value.as_integer().is_none_or(|number| number.as_str() != VERSION) {
                    let fix = "write that, or upgrade podrun";
                    return Err((span, format!("this podrun reads version = {VERSION}; {fix}")));
                }
            }
            _ if option(own, &name).is_none()
                && commands.iter().any(|other| option(other, &name).is_some()) => {}
            (value, _) => add(&mut general, own, &name, value).map_err(|why| (span, why))?,
        }
    }
    // A flag that is false has hidden one above the tables, and is now left out.
    let mut all = special.over(general, own);
    all.0.retain(|name, values| {
        option(own, name).is_some_and(|one| one.get_action().takes_values()) || values.is_empty()
    });
    Ok(all)
}

/// As they stand in the file, so that its first mistake is the one that is named.
fn in_order<'a, 'b>(
    table: &'a DeTable<'b>,
) -> Vec<(&'a Spanned<DeString<'b>>, &'a Spanned<DeValue<'b>>)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    entries
}

fn option<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    let is_it = |one: &&Arg| {
        key(one) == name || one.get_all_aliases().is_some_and(|all| all.contains(&name))
    };
    command.get_arguments().find(is_it)
}

fn add(
    given: &mut Given,
    command: &Command,
    name: &str,
    value: &DeValue<'_>,
) -> Result<(), String> {
    let parse =
        |words: Vec<String>| command.clone().no_binary_name(true).try_get_matches_from(words).err();
    let Some(option) = option(command, name) else {
        let near = parse(vec![format!("--{name}")])
            .and_then(|error| Some(error.get(ContextKind::SuggestedArg)?.to_string()));
        let fix = near.map_or_else(
            || format!("see `podrun {} --help`", command.get_name()),
            |near| format!("did you mean {}?", option_name(&near)),
        );
        return Err(format!("{name:?} is no setting of {}; {fix}", command.get_name()));
    };
    if ONLY_TYPED.contains(&name) {
        return Err(format!("{name} is no setting; give --{name} on the command line"));
    }
    let one = Given(
        [(key(option), values(option, value).map_err(|why| format!("{name}: {why}"))?)].into(),
    );
    let is_bad =
        |error: &clap::Error| matches!(error.kind(), Flaw::ValueValidation | Flaw::InvalidValue);
    if let Some(error) = parse(one.words(|_| true)).filter(is_bad) {
        return Err(usage::cause_of(&error));
    }
    if given.has(&key(option)) {
        return Err(format!("{name} is set twice; keep one"));
    }
    given.0.extend(one.0);
    Ok(())
}

fn values(option: &Arg, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let text = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        _ => Err("give a text in quotes, a number, true or false, or a list of those".to_owned()),
    };
    if !option.get_action().takes_values() {
        return Ok(if usage::truth(&text(value)?)? { Vec::new() } else { vec!["false".into()] });
    }
    let Some(list) = value.as_array() else {
        let text = text(value)?;
        return if key(option) == PROGRAM { usage::shell_words(&text) } else { Ok(vec![text]) };
    };
    let texts = list.iter().map(|value| text(value.get_ref())).collect::<Result<Vec<_>, _>>()?;
    match option.get_action() {
        _ if key(option).ends_with("-args") => Ok(vec![shell_words::join(texts)]),
        _ if texts.is_empty() => Err("the list is empty; leave the setting out".into()),
        ArgAction::Append => Ok(texts),
        _ => Ok(vec![texts.join(",")]),
    }
}
