//! Lists of hosts, as Slurm, Open MPI, MPICH, DeepSpeed, Grid Engine and people write them.
//!
//! One grammar reads them all. Names are separated by commas or blanks, and may hold ranges. A
//! count of slots follows its names, as `:4`, `4` or `slots=4`. A repeated name's slots add up.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use crate::limits;

const MAX_NAME_BYTES: usize = 255;

/// One host of a list.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedHost {
    /// The name for `ssh`, perhaps after `user@`. It has no leading `-` and no shell syntax.
    pub name: String,
    /// Its share of the instances.
    pub slots: Slots,
}

/// How many instances a host is meant for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slots {
    /// The host's weight, which is also its number of instances unless the job says otherwise.
    pub wanted: Option<usize>,
    /// The most instances that the host may have.
    pub most: Option<usize>,
}

/// Reads a list such as `a,b[0-3]:2`. An error names the cause and the fix.
pub fn parse_list(text: &str) -> Result<Vec<ListedHost>, String> {
    let mut list = HostList::default();
    text.lines().try_for_each(|line| list.add_line(line))?;
    list.finish()
}

/// Reads a host file.
pub fn parse_file(text: &str) -> Result<Vec<ListedHost>, String> {
    let mut list = HostList::default();
    for (line, number) in text.lines().zip(1..) {
        let content = line.split('#').next().unwrap_or_default();
        list.add_line(&without_queue(content)).map_err(|why| format!("line {number}: {why}"))?;
    }
    list.finish()
}

/// Grid Engine writes `HOST SLOTS QUEUE@HOST CORES`, of which only the first two count.
fn without_queue(line: &str) -> String {
    let names_host = |queue: &str, host: &str| {
        let short = |name: &str| name.split('.').next().unwrap_or_default().to_ascii_lowercase();
        // Grid Engine truncates a long host name.
        queue.split_once('@').is_some_and(|(_, own)| short(host).starts_with(&short(own)))
    };
    let is_cores = |word: &str| {
        ["UNDEFINED", "<NULL>"].iter().any(|none| none.eq_ignore_ascii_case(word))
            || (word.contains(',')
                && word.chars().all(|one| one.is_ascii_digit() || ",:".contains(one)))
    };
    match line.split_whitespace().collect::<Vec<_>>()[..] {
        [host, slots, queue, ref rest @ ..]
            if slots.bytes().all(|byte| byte.is_ascii_digit())
                && rest.len() <= 1
                && (names_host(queue, host) || rest.iter().any(|word| is_cores(word))) =>
        {
            format!("{host} {slots}")
        }
        _ => line.into(),
    }
}

#[derive(Default)]
struct HostList {
    hosts: Vec<ListedHost>,
    /// Each host's index, by its name in lower case.
    indices: HashMap<String, usize>,
    /// The number of names read, counting repeats.
    mentions: usize,
}

impl HostList {
    fn add_line(&mut self, line: &str) -> Result<(), String> {
        // MPICH also separates an option with a colon.
        let split_option =
            |word: String| match word.split_once('=').and_then(|(before, _)| before.rfind(':')) {
                Some(colon) => vec![word[..colon].to_owned(), word[colon + 1..].to_owned()],
                None => vec![word],
            };
        let mut words = words(line)?.into_iter().flat_map(split_option);
        let mut entry: Option<HostEntry> = None;
        while let Some(word) = words.next() {
            let is_key =
                |word: &str| HostEntry::KEYS.iter().any(|key| key.eq_ignore_ascii_case(word));
            let setting = match word.split_once(['=', ':']) {
                Some((key, value)) if is_key(key) || word.contains('=') => {
                    Some((key, value.to_owned()))
                }
                None if is_key(&word) && entry.is_some() => {
                    Some((&*word, words.next().unwrap_or_default()))
                }
                None if word.bytes().all(|byte| byte.is_ascii_digit()) => {
                    Some(("slots", word.clone()))
                }
                _ => None,
            };
            match (setting, &mut entry) {
                (Some((key, value)), Some(entry)) => entry.set(key, &value)?,
                (Some(_), None) => {
                    return Err(format!("{word:?} follows no host; name the host first"));
                }
                (None, _) => {
                    entry.replace(HostEntry::new(&word)?).map_or(Ok(()), |done| self.add(done))?
                }
            }
        }
        entry.map_or(Ok(()), |done| self.add(done))
    }

    fn add(&mut self, HostEntry { pattern, user, slots }: HostEntry) -> Result<(), String> {
        for name in expand(&pattern)? {
            let name = user.as_ref().map_or_else(|| name.clone(), |user| format!("{user}@{name}"));
            check(&name)?;
            self.mentions += 1;
            let index = *self.indices.entry(name.to_ascii_lowercase()).or_insert(self.hosts.len());
            if index == limits::HOSTS || self.mentions > limits::REPLICAS {
                return Err(too_many());
            }
            let wanted = slots.wanted.or(slots.most);
            let Some(ListedHost { slots: known, .. }) = self.hosts.get_mut(index) else {
                self.hosts.push(ListedHost { name, slots: Slots { wanted, ..slots } });
                continue;
            };
            let total = known.wanted.unwrap_or(1) + wanted.unwrap_or(1);
            known.wanted = Some(total.min(limits::REPLICAS));
            known.most = known.most.zip(slots.most).map(|(one, other)| one + other);
        }
        Ok(())
    }

    fn finish(self) -> Result<Vec<ListedHost>, String> {
        let none = || "it names no host; write names, as in `a,b` or `node[1-4]`".to_owned();
        Some(self.hosts).filter(|hosts| !hosts.is_empty()).ok_or_else(none)
    }
}

fn too_many() -> String {
    format!("it names more than {} hosts; name fewer", limits::HOSTS)
}

/// Splits a line into words. Blanks inside brackets, or beside `=` or a lone `:`, do not split.
fn words(line: &str) -> Result<Vec<String>, String> {
    let (mut words, mut is_inside, mut is_new_word) = (Vec::<String>::new(), false, true);
    for letter in line.chars() {
        if letter.is_whitespace() || (letter == ',' && !is_inside) {
            let is_open = |word: &String| {
                word.ends_with('=') || (word.ends_with(':') && !word.ends_with("::"))
            };
            is_new_word |= !is_inside && (letter == ',' || !words.last().is_some_and(is_open));
            continue;
        }
        is_inside = letter == '[' || (is_inside && letter != ']');
        match words.last_mut() {
            // A colon starts `::1`, and otherwise belongs to the name before it.
            Some(word)
                if !is_new_word || letter == '=' || (letter == ':' && !line.contains("::")) =>
            {
                word.push(letter)
            }
            _ => words.push(letter.into()),
        }
        is_new_word = false;
    }
    match words.iter().find(|word| word.len() > 1 << 20) {
        Some(_) => Err("it has a word of over 1 MiB; name a list of hosts".into()),
        None => Ok(words),
    }
}

/// A name or a range of names, with what follows it.
struct HostEntry {
    pattern: String,
    user: Option<String>,
    slots: Slots,
}

impl HostEntry {
    const KEYS: [&str; 3] = ["slots", "max_slots", "max-slots"];

    fn new(word: &str) -> Result<Self, String> {
        let (user, host) =
            word.rsplit_once('@').map_or((None, word), |(user, host)| (Some(user.into()), host));
        let (pattern, count) = match host.rsplit_once(':') {
            Some((name, count)) if !is_ipv6(host) && !is_ipv6(unbracketed(host)) => {
                (name, Some(count))
            }
            _ => (host, None),
        };
        let pattern = if is_ipv6(unbracketed(pattern)) { unbracketed(pattern) } else { pattern };
        let mut entry = Self { pattern: pattern.into(), user, slots: Slots::default() };
        count.map_or(Ok(()), |count| entry.set("slots", count)).map(|()| entry)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let (host, most) = (shortened(&self.pattern), limits::INSTANCES_PER_HOST);
        let count_field = match &*key.to_ascii_lowercase() {
            "slots" | "slot" | "cpu" | "count" => &mut self.slots.wanted,
            "max_slots" | "max-slots" => &mut self.slots.most,
            "user" | "username" => {
                self.user = Some(value.into());
                return Ok(());
            }
            "port" => return Err(format!("{host:?} has a port; put that in ~/.ssh/config")),
            _ => {
                let key = shortened(key);
                return Err(format!(
                    "{host:?} has {key:?}, which podrun does not know; leave only slots, \
                     max_slots and user"
                ));
            }
        };
        let Some(count) = value.parse().ok().filter(|count| (1..=most).contains(count)) else {
            let value = shortened(value);
            return Err(format!(
                "{host:?} has {value:?} slots; give 1 to {most} (a port belongs in ~/.ssh/config)"
            ));
        };
        match count_field.replace(count) {
            Some(before) if before != count => {
                Err(format!("{host:?} has both {before} and {count} slots; leave one"))
            }
            _ => Ok(()),
        }
    }
}

fn is_ipv6(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

fn unbracketed(text: &str) -> &str {
    text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text)
}

fn shortened(text: &str) -> String {
    text.chars().take(60).collect()
}

/// Expands ranges: `a[1-2]b[08,10]` gives `a1b08`, `a1b10`, `a2b08` and `a2b10`.
fn expand(pattern: &str) -> Result<Vec<String>, String> {
    let bad =
        || format!("{:?} has no valid range; write it as in `node[01-04,7]`", shortened(pattern));
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((before, after)) = rest.split_once('[') {
        let (ranges, after) = after.split_once(']').ok_or_else(bad)?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let bounds = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
            let (start, end) = bounds.filter(|(start, end)| start <= end).ok_or_else(bad)?;
            if (numbers.len() + (end - start) as usize + 1) * names.len() > limits::HOSTS {
                return Err(too_many());
            }
            check_len(names[0].len() + before.len() + first.len(), pattern)?;
            let width = first.len();
            numbers.extend((start..=end).map(|number| format!("{number:0width$}")));
        }
        let longer = |name: &String| {
            numbers.iter().map(|number| format!("{name}{before}{number}")).collect::<Vec<_>>()
        };
        (names, rest) = (names.iter().flat_map(longer).collect(), after);
    }
    check_len(rest.len(), pattern)?;
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn check_len(bytes: usize, name: &str) -> Result<(), String> {
    let too_long =
        || format!("{:?}... is over {MAX_NAME_BYTES} bytes long; name a host", shortened(name));
    (bytes <= MAX_NAME_BYTES).then_some(()).ok_or_else(too_long)
}

fn check(name: &str) -> Result<(), String> {
    check_len(name.len(), name)?;
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
    };
    let (users, host) = name.rsplit_once('@').unwrap_or(("nobody", name));
    if users.split('@').all(is_plain) && (is_plain(host) || is_ipv6(host)) {
        return Ok(());
    }
    Err(format!(
        "{:?} is no host's name; use letters, digits, `.`, `_` and `-`, and start with a letter \
         or a digit",
        shortened(name)
    ))
}
