//! Chooses each host's address from what the others have found. No name is ever resolved.

use std::collections::BTreeMap;

use podrun_net::Interface;

use crate::Outcome;
use crate::agents::Agents;
use crate::protocol::{Offer, Reached};

/// Who reaches whom. Hosts go by their agents' indices.
pub(crate) struct Reach {
    /// A bit for each of a host's addresses that all have reached, and for each that any has.
    hosts: BTreeMap<usize, (u32, u32)>,
    /// The hosts that each one cannot reach, with what it has tried.
    pub gaps: BTreeMap<usize, Vec<(usize, String)>>,
}

impl Reach {
    pub fn new(hosts: impl Iterator<Item = usize>) -> Self {
        Self { hosts: hosts.map(|index| (index, (u32::MAX, 0))).collect(), gaps: BTreeMap::new() }
    }

    pub fn note(&mut self, prober: usize, results: Vec<(usize, Reached)>) {
        for (target, reached) in results {
            match (reached, self.hosts.get_mut(&target)) {
                (Ok(bits), Some((by_all, by_any))) => {
                    (*by_all, *by_any) = (*by_all & bits, *by_any | bits)
                }
                (Err(tried), _) => self.gaps.entry(prober).or_default().push((target, tried)),
                _ => {}
            }
        }
    }

    /// The host that is in the most gaps, and of those the last.
    pub fn worst(&self) -> usize {
        let mut counts = BTreeMap::<usize, usize>::new();
        for (from, gaps) in &self.gaps {
            *counts.entry(*from).or_default() += gaps.len();
            gaps.iter().for_each(|(to, _)| *counts.entry(*to).or_default() += 1);
        }
        counts.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default().0
    }

    /// The first address that all reach. If there is none, those that some do.
    pub fn interfaces(&self, host: usize, offer: &Offer) -> Vec<Interface> {
        let (by_all, by_any) = self.hosts[&host];
        let bits = if by_all & by_any == 0 { by_any } else { 1 << by_all.trailing_zeros() };
        let chosen =
            offer.interfaces.iter().zip(0..u32::BITS).filter(|(_, bit)| bits >> bit & 1 == 1);
        chosen.map(|(interface, _)| interface.clone()).collect()
    }

    /// Each host's [`interfaces`](Self::interfaces), if all reach all.
    pub fn choose(
        &self,
        agents: &Agents,
        offers: &[(usize, Offer)],
        warnings: &mut Vec<String>,
    ) -> Result<Vec<Vec<Interface>>, Outcome> {
        let name = |index: usize| &agents.all[index].name;
        let mut gaps =
            self.gaps.iter().flat_map(|(from, all)| all.iter().map(move |gap| (*from, gap)));
        if let Some((from, (to, tried))) = gaps.next() {
            let more = match gaps.count() {
                0 => String::new(),
                1 => ", and 1 more of the ways between hosts fails too".into(),
                count => format!(", and {count} more of the ways between hosts fail too"),
            };
            let cause = format!(
                "host {} cannot reach host {} ({tried}){more}; {FIX}",
                name(from),
                name(*to)
            );
            return Err(Outcome::failure(1, cause));
        }
        let choose = |(index, offer): &(usize, Offer)| {
            let interfaces = self.interfaces(*index, offer);
            if interfaces.len() > 1 {
                warnings.push(format!(
                    "host {} has no address that all others reach; Gloo and NCCL need one",
                    name(*index)
                ));
            }
            interfaces
        };
        Ok(offers.iter().map(choose).collect())
    }
}

pub(crate) const FIX: &str = "let the firewall pass TCP between the hosts, on any port";
