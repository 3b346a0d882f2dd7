//! Checks hosts as the start of a job would, but goes on after a failure, and measures the links.

use bytesize::ByteSize;
use podrun_net::Key;
use serde::Serialize;

use crate::agents::Agents;
use crate::facts;
use crate::inbox::Inbox;
use crate::protocol::{News, Offer, Order, VERSION};
use crate::setup::routes::{self, Reach};
use crate::setup::{Setup, cannot_start};
use crate::wording::named;
use crate::{Hosts, Outcome};

/// Below these hard limits on open files and processes, even a small job with loaders may fail.
const LEAST_LIMITS: [(u64, &str, &str); 2] =
    [(1024, "open files", "nofile"), (256, "processes", "nproc")];
/// A link that is this many times slower than the fastest holds up every step.
const SLOW_FACTOR: f64 = 4.0;
/// Bytes per second. Above it, one stream measures the processor rather than the link.
const FAST_ENOUGH: f64 = 500e6;

/// One finding.
#[derive(Serialize)]
pub struct Check {
    /// `None` if it is about all of them.
    pub host: Option<String>,
    /// `login`, `start`, `versions`, `devices`, `limits`, `reach` or `bandwidth`.
    pub check: &'static str,
    /// What was found.
    pub found: String,
    /// `None` if all is well.
    pub fix: Option<String>,
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, host: &str, check: &'static str, found: impl ToString, fix: Option<String>) {
        self.0.push(Check {
            host: Some(host.into()).filter(|_| !host.is_empty()),
            check,
            found: found.to_string(),
            fix,
        });
    }

    /// Our messages end in their fix.
    fn fail(&mut self, host: &str, check: &'static str, message: &str) {
        let prefixes = [format!("cannot start on host {host}: "), format!("on host {host}: ")];
        let message =
            prefixes.iter().find_map(|prefix| message.strip_prefix(prefix)).unwrap_or(message);
        let (found, fix) =
            message.split_once("; ").unwrap_or((message, "check that the host is up"));
        self.add(host, check, found, Some(fix.into()));
    }

    fn add_offer(&mut self, host: &str, offer: &Offer) {
        let versions = [facts::PYTHON, facts::MPI]
            .iter()
            .filter_map(|&name| Some(format!(", {name} {}", offer.facts.get(name)?)));
        self.add(
            host,
            "versions",
            format!("podrun {VERSION}{}", versions.collect::<String>()),
            None,
        );
        let (cores, gpus) = (offer.inventory.usable_cores, offer.inventory.gpus.len());
        match &offer.warning {
            Some(warning) => self.add(
                host,
                "devices",
                warning,
                Some("check the driver with `nvidia-smi`".into()),
            ),
            None => self.add(host, "devices", format!("cores: {cores}, GPUs: {gpus}"), None),
        }
        let limits = offer.limits.iter().zip(LEAST_LIMITS);
        let shown = limits.clone().map(|(limit, (_, what, _))| {
            format!("{what}: {}", limit.map_or("unlimited".into(), |limit| limit.to_string()))
        });
        let low = limits.filter(|(limit, (least, ..))| limit.is_some_and(|limit| limit < *least));
        let raises: Vec<_> =
            low.map(|(_, (least, _, name))| format!("`{name}` to at least {least}")).collect();
        let fix = (!raises.is_empty())
            .then(|| format!("raise {} in /etc/security/limits.conf", raises.join(" and ")));
        self.add(host, "limits", shown.collect::<Vec<_>>().join(", "), fix);
    }

    fn add_reach(&mut self, agents: &Agents, offers: &[(usize, Offer)], reach: &Reach) {
        for (index, offer) in offers {
            let host = &agents.all[*index].name;
            let Some(gaps) = reach.gaps.get(index) else {
                let own = reach.interfaces(*index, offer).into_iter().next();
                let own =
                    own.map(|one| format!(", and is reached at {} ({})", one.address, one.name));
                self.add(
                    host,
                    "reach",
                    format!("reaches all others{}", own.unwrap_or_default()),
                    None,
                );
                continue;
            };
            let names: Vec<_> = gaps.iter().map(|(other, _)| &*agents.all[*other].name).collect();
            self.add(
                host,
                "reach",
                format!("cannot reach {} ({})", named(&names), gaps[0].1),
                Some(routes::FIX.into()),
            );
        }
    }
}

/// Runs every check. It takes over this process's signals, so call it before any thread starts.
pub fn examine(hosts: &Hosts) -> Result<Vec<Check>, Outcome> {
    let inbox = &Inbox::open().map_err(cannot_start)?;
    let setup = Setup::new(hosts, inbox);
    let (mut agents, answers) = setup.survey(Key::random().map_err(cannot_start)?, usize::MAX)?;
    let (mut checks, offers) = (Checks::default(), answers.given);
    for (index, failure) in answers.failed {
        // Exit code 2 is a host's own refusal, so its login has worked.
        let check = if failure.is_refusal() { "start" } else { "login" };
        checks.fail(&agents.all[index].name, check, &failure.cause.unwrap_or_default());
    }
    for (index, offer) in &offers {
        let agent = &agents.all[*index];
        let way = if agent.is_here() {
            "this host"
        } else if hosts.is_by_srun {
            "by srun"
        } else {
            "by ssh"
        };
        checks.add(&agent.name, "login", way, None);
        checks.add_offer(&agent.name, offer);
    }
    let by_name: Vec<_> =
        offers.iter().map(|(index, offer)| (&*agents.all[*index].name, &offer.facts)).collect();
    for difference in facts::differences(&by_name, None) {
        let found = difference.split("; ").next().unwrap_or_default();
        checks.add(
            "",
            "versions",
            found,
            Some("use hosts that are alike, or the bits may differ from one machine's".into()),
        );
    }
    if offers.len() > 1 {
        let (reach, failed) = setup.probe(&mut agents, &offers, usize::MAX)?;
        failed.into_iter().for_each(|(index, failure)| {
            checks.fail(&agents.all[index].name, "reach", &failure.cause.unwrap_or_default())
        });
        checks.add_reach(&agents, &offers, &reach);
        measure(&mut checks, &setup, &mut agents, &offers, &reach)?;
    }
    let places: std::collections::HashMap<_, _> =
        hosts.list.iter().map(|host| &host.name).zip(0..).collect();
    checks.0.sort_by_key(|check| check.host.as_ref().map_or(usize::MAX, |host| places[host]));
    Ok(checks.0)
}

/// From each host to the next, one link at a time, so that none takes from another.
fn measure(
    checks: &mut Checks,
    setup: &Setup<'_>,
    agents: &mut Agents,
    offers: &[(usize, Offer)],
    reach: &Reach,
) -> Result<(), Outcome> {
    let mut rates = Vec::new();
    for ((from, _), (to, offer)) in offers.iter().zip(offers.iter().cycle().skip(1)) {
        let is_cut_off =
            reach.gaps.get(from).is_some_and(|gaps| gaps.iter().any(|(other, _)| other == to));
        let interface = reach.interfaces(*to, offer).into_iter().next();
        let Some(interface) = interface.filter(|_| !is_cut_off && !agents.all[*from].is_dismissed)
        else {
            continue;
        };
        agents.order(*from, &Order::Measure(*to, (interface.address, offer.door_port).into()));
        let rate = |_, news| if let News::Bandwidth(rate) = news { Some(rate) } else { None };
        let round = setup.round(usize::MAX);
        let rate = round.collect(agents, Some(*from), |_, _| (), rate)?.given.pop();
        rates.push((*from, *to, rate.map_or(Err("its agent was lost".into()), |(_, rate)| rate)));
    }
    let fastest = rates.iter().filter_map(|(.., rate)| rate.clone().ok()).fold(0.0, f64::max);
    for (from, to, rate) in rates {
        let (host, other) = (&agents.all[from].name, &agents.all[to].name);
        let is_fine =
            rate.as_ref().is_ok_and(|&rate| rate >= FAST_ENOUGH.min(fastest / SLOW_FACTOR));
        let found = match rate {
            Ok(rate) => {
                format!("{:.0} Mbit/s ({}/s) to {other}", rate * 8e-6, ByteSize(rate as u64))
            }
            Err(why) => format!("no data gets to {other} ({why})"),
        };
        let fix = "it is far below the other links: check both hosts' cables, link speeds (`ethtool`) and MTU";
        checks.add(host, "bandwidth", found, (!is_fine).then(|| fix.into()));
    }
    Ok(())
}
