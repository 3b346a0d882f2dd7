//! Holds the parsers to `tests/released/commands.txt`, which only ever gains lines.

use std::collections::BTreeSet;

use clap::{Arg, Command};

use super::{all_commands, arguments, full_name};

const LIST: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/released/commands.txt");

#[test]
fn every_released_command_and_flag_is_still_there_and_each_new_one_is_listed() {
    let list = std::fs::read_to_string(LIST).unwrap();
    let released: BTreeSet<_> = list.lines().map(String::from).collect();
    let offered: BTreeSet<_> = all_commands().iter().flat_map(lines).collect();
    let missing = |of: &BTreeSet<String>, from| of.difference(from).cloned().collect::<Vec<_>>();
    let (gone, new) = (missing(&released, &offered), missing(&offered, &released));
    assert!(gone.is_empty(), "users rely on these; bring them back:\n{}", gone.join("\n"));
    assert!(new.is_empty(), "to promise these for good, add them to {LIST}:\n{}", new.join("\n"));
}

fn lines(command: &Command) -> Vec<String> {
    let name = full_name(command);
    let parent = name.strip_suffix(command.get_name()).unwrap();
    let aliases = command.get_all_aliases().map(|alias| format!("{parent}{alias}"));
    let own = arguments(command).flat_map(spellings).map(|spelling| format!("{name} {spelling}"));
    aliases.chain([name.to_owned()]).chain(own).collect()
}

/// Each name of `argument`, with each form of value.
fn spellings(argument: &Arg) -> Vec<String> {
    let longs = argument.get_all_aliases().into_iter().flatten().chain(argument.get_long());
    let letters =
        argument.get_all_short_aliases().into_iter().flatten().chain(argument.get_short());
    let names = longs.map(|long| format!("--{long}")).chain(letters.map(|one| format!("-{one}")));
    let names = names.chain(argument.get_index().map(|index| format!("#{index}")));
    let mut values = Vec::new();
    if argument.get_action().takes_values() {
        let choices = argument.get_possible_values();
        values.extend(choices.iter().map(|choice| format!(" {}", choice.get_name())));
        values.extend(choices.is_empty().then(|| " VALUE".into()));
    }
    if argument.get_num_args().is_some_and(|count| count.min_values() == 0) {
        values.push(String::new());
    }
    names.flat_map(|name| values.iter().map(move |value| format!("{name}{value}"))).collect()
}
