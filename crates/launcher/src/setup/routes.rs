//! Chooses each host's address from what the others have found. No name is ever resolved.

use std::collections::BTreeMap;
use std::time::Duration;

use podrun_console::Error;
use podrun_net::Interface;
use podrun_protocol::{HostInfo, ProbeResult};

use crate::agents::Agents;

/// Which host reaches which, by their ids.
pub(crate) struct Routes {
    /// For each host, a bit for each address that all others have reached, and that any has.
    hosts: BTreeMap<usize, (u32, u32)>,
    /// For each host, those that it cannot reach, with what it has tried.
    pub unreachable: BTreeMap<usize, Vec<(usize, String)>>,
    /// The shortest that any probe has taken.
    pub round_trip: Option<Duration>,
}

impl Routes {
    pub fn new(hosts: impl Iterator<Item = usize>) -> Self {
        let hosts = hosts.map(|host| (host, (u32::MAX, 0))).collect();
        Self { hosts, unreachable: BTreeMap::new(), round_trip: None }
    }

    pub fn add(&mut self, prober: usize, results: Vec<(usize, ProbeResult)>) {
        for (target, reached) in results {
            match (reached, self.hosts.get_mut(&target)) {
                (Ok((bits, time)), Some((by_all, by_any))) => {
                    (*by_all, *by_any) = (*by_all & bits, *by_any | bits);
                    self.round_trip = Some(self.round_trip.map_or(time, |least| least.min(time)));
                }
                (Err(tried), _) => {
                    self.unreachable.entry(prober).or_default().push((target, tried))
                }
                _ => {}
            }
        }
    }

    /// Returns the host that has a part in the most failed probes, and of those the last.
    pub fn worst_host(&self) -> usize {
        let mut counts = BTreeMap::<usize, usize>::new();
        for (from, unreachable) in &self.unreachable {
            *counts.entry(*from).or_default() += unreachable.len();
            unreachable.iter().for_each(|(to, _)| *counts.entry(*to).or_default() += 1);
        }
        counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default().0
    }

    /// Returns the first interface that all others reach. If there is none, those that some reach.
    pub fn interfaces(&self, host: usize, info: &HostInfo) -> Vec<Interface> {
        let (by_all, by_any) = self.hosts[&host];
        let bits = if by_all & by_any == 0 { by_any } else { 1 << by_all.trailing_zeros() };
        let chosen =
            info.interfaces.iter().zip(0..u32::BITS).filter(|(_, bit)| bits >> bit & 1 == 1);
        chosen.map(|(interface, _)| interface.clone()).collect()
    }

    /// Returns each host's [`interfaces`](Self::interfaces), if all hosts reach all.
    pub fn choose(
        &self,
        agents: &Agents,
        infos: &[(usize, HostInfo)],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Vec<Interface>>, Error> {
        let mut unreachable =
            self.unreachable.iter().flat_map(|(from, all)| all.iter().map(move |to| (*from, to)));
        if let Some((from, (to, tried))) = unreachable.next() {
            let more = match unreachable.count() {
                0 => String::new(),
                1 => ", and 1 more of the ways between hosts fails too".into(),
                count => format!(", and {count} more of the ways between hosts fail too"),
            };
            let (from, to) = (agents.name(from), agents.name(*to));
            let cause = format!("host {from} cannot reach host {to} ({tried}){more}; {FIX}");
            return Err(Error::new(cause));
        }
        let choose = |(host, info): &(usize, HostInfo)| {
            let interfaces = self.interfaces(*host, info);
            if interfaces.len() > 1 {
                let (name, why) = (agents.name(*host), "Gloo and NCCL need one");
                warnings.push(format!("host {name} has no address that all others reach; {why}"));
            }
            interfaces
        };
        Ok(infos.iter().map(choose).collect())
    }
}

pub(crate) const FIX: &str =
    "let the firewall pass TCP between the hosts, on any port or on those of --ports";
