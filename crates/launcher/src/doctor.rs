//! Checks hosts as the start of a job would, but goes on after a failure, and measures the links.

use bytesize::ByteSize;
use podrun_console::Error;
use podrun_net::Key;
use podrun_protocol::handshake::VERSION;
use podrun_protocol::{AgentCommand, AgentEvent, HostInfo, facts};
use serde::{Deserialize, Serialize};

use crate::agents::Agents;
use crate::host_names::named;
use crate::hosts::Hosts;
use crate::inbox::{Inbox, cannot_start};
use crate::setup::differences::{differences, gpu_difference};
use crate::setup::routes::{FIX, Routes};
use crate::setup::session::Setup;

/// Below these hard limits on open files and processes, even a small job with loaders may fail.
const LEAST_LIMITS: [(u64, &str, &str); 2] =
    [(1024, "open files", "nofile"), (256, "processes", "nproc")];
/// PyTorch's loader workers and NCCL die of a bus error when `/dev/shm` is full.
const LEAST_SHM: ByteSize = ByteSize::mib(512);
/// A link that is this many times slower than the fastest holds up every step.
const SLOW_FACTOR: f64 = 4.0;
/// Bytes per second. Above it, one stream measures the processor rather than the link.
const FAST_ENOUGH: f64 = 500e6;

/// One finding.
#[derive(Clone, Serialize, Deserialize)]
pub struct Check {
    /// The host, or `None` if the finding is about all hosts.
    pub host: Option<String>,
    /// `pods`, `login`, `start`, `versions`, `devices`, `limits`, `reach` or `bandwidth`.
    pub check: String,
    /// What was found.
    pub found: String,
    /// The fix, or `None` if all is well.
    pub fix: Option<String>,
}

impl Check {
    /// Splits `message` at its semicolon, after which our messages have their fix.
    pub fn failed(host: Option<String>, check: &str, message: &str) -> Self {
        let (found, fix) =
            message.split_once("; ").unwrap_or((message, "check that the host is up"));
        Self { host, check: check.into(), found: found.into(), fix: Some(fix.into()) }
    }
}

#[derive(Default)]
struct Checks(Vec<Check>);

impl Checks {
    fn add(&mut self, host: &str, check: &'static str, found: impl ToString, fix: Option<String>) {
        let host = Some(host.into()).filter(|_| !host.is_empty());
        self.0.push(Check { host, check: check.into(), found: found.to_string(), fix });
    }

    fn fail(&mut self, host: &str, check: &'static str, message: &str) {
        let prefixes = [format!("cannot start on host {host}: "), format!("on host {host}: ")];
        let message =
            prefixes.iter().find_map(|prefix| message.strip_prefix(prefix)).unwrap_or(message);
        self.0.push(Check::failed(Some(host.into()), check, message));
    }

    fn add_host_info(&mut self, host: &str, info: &HostInfo) {
        let version = |name| Some(format!(", {name} {}", info.facts.get(name)?));
        let versions: String =
            [facts::PYTHON, facts::MPI].into_iter().filter_map(version).collect();
        self.add(host, "versions", format!("podrun {VERSION}{versions}"), None);
        let (cores, gpus) = (info.inventory.usable_cores, info.inventory.gpus.len());
        let found = info.gpu_warning.clone().unwrap_or(format!("cores: {cores}, GPUs: {gpus}"));
        let fix = info.gpu_warning.is_some().then(|| "check the driver with `nvidia-smi`".into());
        self.add(host, "devices", found, fix);
        let limits = info.limits.iter().zip(LEAST_LIMITS);
        let shown = limits.clone().map(|(limit, (_, what, _))| {
            format!("{what}: {}", limit.map_or("unlimited".into(), |limit| limit.to_string()))
        });
        let low = limits.filter(|(limit, (least, ..))| limit.is_some_and(|limit| limit < *least));
        let raises: Vec<_> =
            low.map(|(_, (least, _, name))| format!("`{name}` to at least {least}")).collect();
        let raise = (!raises.is_empty())
            .then(|| format!("raise {} in /etc/security/limits.conf", raises.join(" and ")));
        let shm = info.shm_bytes.map(ByteSize);
        let enlarge = shm.filter(|&size| size < LEAST_SHM).map(|_| {
            format!(
                "give /dev/shm at least {LEAST_SHM}, for loader workers and NCCL: in Docker by \
                 `--shm-size`, and in Kubernetes by an `emptyDir` with `medium: Memory`"
            )
        });
        let shm = format!("/dev/shm: {}", shm.map_or("unlimited".into(), |size| size.to_string()));
        let fix = raise.into_iter().chain(enlarge).reduce(|a, b| format!("{a}; {b}"));
        self.add(host, "limits", shown.chain([shm]).collect::<Vec<_>>().join(", "), fix);
    }

    fn add_routes(&mut self, agents: &Agents, infos: &[(usize, HostInfo)], routes: &Routes) {
        for (id, info) in infos {
            let host = agents.name(*id);
            let Some(unreachable) = routes.unreachable.get(id) else {
                let own = routes.interfaces(*id, info).into_iter().next();
                let own =
                    own.map(|one| format!(", and is reached at {} ({})", one.address, one.name));
                let found = format!("reaches all others{}", own.unwrap_or_default());
                self.add(host, "reach", found, None);
                continue;
            };
            let names: Vec<_> = unreachable.iter().map(|(other, _)| agents.name(*other)).collect();
            let found = format!("cannot reach {} ({})", named(&names), unreachable[0].1);
            self.add(host, "reach", found, Some(FIX.into()));
        }
    }
}

/// Runs every check. It takes over this process's signals, so call it before any thread starts.
pub fn examine(hosts: &Hosts) -> Result<Vec<Check>, Error> {
    let inbox = &Inbox::open()?;
    let setup = Setup::new(hosts, inbox);
    let (mut agents, answers) = setup.connect(Key::random().map_err(cannot_start)?, usize::MAX)?;
    let (mut checks, infos) = (Checks::default(), answers.given);
    for (id, failure) in answers.failed {
        // Only an agent that runs can refuse the job, so its login has worked.
        let check = if failure.is_usage() { "start" } else { "login" };
        checks.fail(agents.name(id), check, &failure.cause);
    }
    for (id, info) in &infos {
        let method = agents.engine_of(*id).method();
        checks.add(agents.name(*id), "login", method, None);
        checks.add_host_info(agents.name(*id), info);
    }
    let by_name: Vec<_> = infos.iter().map(|(id, info)| (agents.name(*id), &info.facts)).collect();
    let gpus =
        infos.iter().map(|(id, info)| (agents.name(*id), info.inventory.gpus.iter().collect()));
    for difference in differences(&by_name, None).into_iter().chain(gpu_difference(gpus)) {
        let found = difference.split("; ").next().unwrap_or_default();
        let fix = "use hosts that are alike, or the bits may differ from one machine's";
        checks.add("", "versions", found, Some(fix.into()));
    }
    if infos.len() > 1 {
        let (routes, failed) = setup.probe(&mut agents, &infos, usize::MAX)?;
        failed
            .into_iter()
            .for_each(|(id, failure)| checks.fail(agents.name(id), "reach", &failure.cause));
        checks.add_routes(&agents, &infos, &routes);
        measure(&mut checks, &setup, &mut agents, &infos, &routes)?;
    }
    let places: std::collections::HashMap<_, _> =
        hosts.list.iter().map(|host| &host.name).zip(0..).collect();
    checks.0.sort_by_key(|check| check.host.as_ref().map_or(usize::MAX, |host| places[host]));
    Ok(checks.0)
}

/// Measures from each host to the next, one link at a time, so that none slows another.
fn measure(
    checks: &mut Checks,
    setup: &Setup<'_>,
    agents: &mut Agents,
    infos: &[(usize, HostInfo)],
    routes: &Routes,
) -> Result<(), Error> {
    let mut rates = Vec::new();
    for ((from, _), (to, info)) in infos.iter().zip(infos.iter().cycle().skip(1)) {
        let is_cut_off = routes.unreachable.get(from).into_iter().flatten().any(|it| it.0 == *to);
        let interface = routes.interfaces(*to, info).into_iter().next();
        let Some(interface) = interface.filter(|_| !is_cut_off && !agents.all[*from].is_closed)
        else {
            continue;
        };
        agents.send(*from, &AgentCommand::Measure(*to, (interface.address, info.port).into()));
        let rate =
            |_, event| if let AgentEvent::Bandwidth(rate) = event { Some(rate) } else { None };
        let gather = setup.gather(usize::MAX);
        let rate = gather.collect(agents, Some(*from), |_, _| (), rate)?.given.pop();
        rates.push((*from, *to, rate.map_or(Err("its agent was lost".into()), |(_, rate)| rate)));
    }
    let fastest = rates.iter().filter_map(|(.., rate)| rate.clone().ok()).fold(0.0, f64::max);
    for (from, to, rate) in rates {
        let (host, other) = (agents.name(from), agents.name(to));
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
