//! Keeps track of who is in the job's group after a death, and who can go on together. Pure.

use std::collections::{BTreeMap, BTreeSet};

use podrun_layout::{Instance, Shape};
use podrun_rendezvous::{Network, NetworkHost, Wish};

#[derive(Default)]
pub(crate) struct Membership {
    /// The live instances of the newest group, each with its wish if it waits for the next.
    members: BTreeMap<Instance, Option<Wish>>,
    /// The processes that take the place of dead ones, and whether each is ready for the state.
    replacements: BTreeMap<Instance, bool>,
    /// The instances that have died or been dropped, and have no replacement.
    pub missing: BTreeSet<Instance>,
}

impl Membership {
    pub fn new(num_instances: usize) -> Self {
        let members = (0..num_instances).map(|one| (Instance(one), None)).collect();
        Self { members, ..Self::default() }
    }

    pub fn members(&self) -> Vec<Instance> {
        self.members.keys().copied().collect()
    }

    pub fn replacements(&self) -> Vec<Instance> {
        self.replacements.keys().copied().collect()
    }

    /// Returns whether it was a member.
    pub fn remove(&mut self, instance: Instance) -> bool {
        self.missing.insert(instance);
        self.replacements.remove(&instance);
        self.members.remove(&instance).is_some()
    }

    pub fn add_wish(&mut self, instance: Instance, wish: Wish) {
        self.replacements.entry(instance).and_modify(|is_ready| *is_ready = wish == Wish::Join);
        self.members.entry(instance).and_modify(|own| *own = Some(wish));
    }

    /// The members that do not wait for a new group.
    pub fn silent(&self) -> Vec<Instance> {
        self.members.iter().filter(|(_, wish)| wish.is_none()).map(|(&one, _)| one).collect()
    }

    /// The members that have not come as far as another. Between hosts, a dying instance's last
    /// message may reach only some, and the others would lack what those have learnt from it.
    pub fn behind(&self) -> Vec<Instance> {
        let position = |wish: &Option<Wish>| match wish {
            Some(Wish::Recover { position, .. } | Wish::Admit { position }) => Some(*position),
            _ => None,
        };
        let furthest = self.members.values().filter_map(position).max();
        let is_behind = |(_, wish): &(_, &Option<Wish>)| position(wish) < furthest;
        self.members.iter().filter(is_behind).map(|(&one, _)| one).collect()
    }

    /// The first member's error, and the first obstacle that any has named.
    pub fn complaints(&self) -> (Option<&String>, Option<&String>) {
        let mut all = self.members.values().filter_map(|wish| match wish {
            Some(Wish::Recover { error, obstacle, .. }) => Some((error, obstacle.as_ref())),
            _ => None,
        });
        (all.clone().next().map(|(error, _)| error), all.find_map(|(_, obstacle)| obstacle))
    }

    pub fn are_replacements_ready(&self) -> bool {
        !self.replacements.is_empty() && self.replacements.values().all(|&is_ready| is_ready)
    }

    /// Returns the instances whose replacements are to be started.
    pub fn replace_missing(&mut self) -> BTreeSet<Instance> {
        self.replacements.extend(self.missing.iter().map(|&one| (one, false)));
        std::mem::take(&mut self.missing)
    }

    pub fn admit_replacements(&mut self) {
        self.members.extend(std::mem::take(&mut self.replacements).keys().map(|&one| (one, None)));
    }

    /// Returns the members of the new group, whose wishes are thereby granted.
    pub fn form(&mut self) -> Vec<Instance> {
        self.members.values_mut().for_each(|wish| *wish = None);
        self.members()
    }
}

/// The replicas of `members`. Each keeps its own, since the first instances have the most.
pub(crate) fn num_replicas(shape: Shape, members: &[Instance]) -> usize {
    members.iter().map(|&one| shape.replicas_of(one).len()).sum()
}

/// The part of `whole` that `members` need, with their new numbers.
pub(crate) fn network_of(whole: &Network, members: &[Instance]) -> Option<Network> {
    let number = |edge| members.partition_point(|one| one.0 < edge);
    let renumbered = |host: &NetworkHost| {
        let instances = number(host.instances.start)..number(host.instances.end);
        (!instances.is_empty()).then(|| NetworkHost { instances, ..host.clone() })
    };
    let hosts: Vec<_> = whole.hosts.iter().filter_map(renumbered).collect();
    // A network of one host would keep its instances from sharing memory.
    (hosts.len() > 1 || whole.hosts.len() == 1).then(|| Network { hosts, ..whole.clone() })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(position: u64) -> Wish {
        Wish::Recover { position, error: String::new(), obstacle: None }
    }

    #[test]
    fn only_those_who_have_come_furthest_go_on() {
        let mut all = Membership::new(5);
        all.remove(Instance(1));
        all.add_wish(Instance(0), at(7));
        all.add_wish(Instance(2), at(8));
        all.add_wish(Instance(4), Wish::Admit { position: 8 });
        assert_eq!(all.silent(), [Instance(3)]);
        assert_eq!(all.behind(), [Instance(0), Instance(3)]);
    }

    #[test]
    fn any_members_keep_their_numbers_of_replicas() {
        let (devices_per_replica, threads_per_replica) = (1, None);
        let whole =
            Shape { num_instances: 5, num_replicas: 13, devices_per_replica, threads_per_replica };
        for chosen in 1..1 << 5 {
            let members: Vec<_> = (0..5).filter(|at| chosen >> at & 1 == 1).map(Instance).collect();
            let num_replicas = num_replicas(whole, &members);
            let part = Shape { num_instances: members.len(), num_replicas, ..whole };
            for (new, &old) in members.iter().enumerate() {
                assert_eq!(part.replicas_of(Instance(new)).len(), whole.replicas_of(old).len());
            }
        }
    }
}
