//! Which additions of a sum a host, or a team of hosts, can do alone. Pure.

use std::ops::Range;

use crate::inter_host::rounds::{Round, most_received};
use crate::tree;

/// A whole subtree: its terms, by their numbers, each with its merges (see [`crate::tree`]).
pub(crate) type Subtree = Vec<(usize, usize)>;

/// One sum, split between the hosts without a change in its tree.
#[derive(Clone, Default)]
pub(crate) struct SumPlan {
    /// This host's *parts*. It counts its terms from 0.
    pub own: Vec<Subtree>,
    /// All hosts' parts, in the order of merging: the host, and the merges.
    pub parts: Vec<(usize, usize)>,
    /// The number of parts that each host has.
    pub counts: Vec<usize>,
}

impl SumPlan {
    /// `terms` are a tree, each with its host and its merges, in ascending order of hosts.
    pub fn new(hosts: usize, own: usize, terms: &[(usize, usize)]) -> Self {
        let mut plan = Self { counts: vec![0; hosts], ..Self::default() };
        for here in terms.chunk_by(|one, next| one.0 == next.0) {
            let host = here[0].0;
            for (subtree, merges) in subtrees(here.iter().map(|term| term.1)) {
                plan.parts.push((host, merges));
                plan.counts[host] += 1;
                plan.own.extend((host == own).then_some(subtree));
            }
        }
        plan
    }

    /// The same plan, once this host has added up each of its parts.
    pub fn merged(&self) -> Self {
        Self { own: (0..self.own.len()).map(|part| vec![(part, 0)]).collect(), ..self.clone() }
    }
}

/// What teams add up as they merge in one round.
pub(crate) struct TeamPlan {
    /// How many parts each team brings.
    pub counts: Vec<usize>,
    pub subtrees: Vec<Subtree>,
}

/// The sum of one term of each member.
pub(crate) struct MemberPlan {
    pub hosts: SumPlan,
    pub rounds: Vec<TeamPlan>,
    /// No team has more parts than this.
    pub most_parts: usize,
    /// The most parts that a host receives in all rounds.
    pub parts_received: usize,
}

impl MemberPlan {
    /// Unless `is_ordered`, any order of merging gives the same bits, so each team has one part.
    pub fn new(
        hosts: &[Range<usize>],
        own: usize,
        (rounds, radix): (&[Round], usize),
        is_ordered: bool,
    ) -> Self {
        let members = hosts[hosts.len() - 1].end;
        // These are the merges that follow each of the parts of some members.
        let merges_of = |positions: Range<usize>, is_first: bool| match is_ordered {
            true => (tree::subtrees(members, &positions).iter())
                .map(|node| tree::merges(members, node, 0))
                .collect(),
            false => vec![usize::from(!is_first)],
        };
        let positions = |team: &Range<usize>| hosts[team.start].start..hosts[team.end - 1].end;
        let of_round = |round: &Round| {
            let first = round.teams[0].start;
            let teams = round.teams.iter();
            let all: Vec<_> =
                teams.map(|team| merges_of(positions(team), team.start == first)).collect();
            let subtrees = subtrees(all.concat().into_iter()).into_iter().map(|it| it.0).collect();
            TeamPlan { counts: all.iter().map(Vec::len).collect(), subtrees }
        };
        let term = |(host, position): (usize, usize)| {
            let here = &hosts[host];
            let merges = merges_of(position..position + 1, position == here.start)[0];
            (host, merges + usize::from(!is_ordered && host > 0 && position + 1 == here.end))
        };
        let placed =
            hosts.iter().zip(0..).flat_map(|(all, host)| all.clone().map(move |at| (host, at)));
        let most_parts = std::cell::Cell::new(1);
        let num_parts = |team: &Range<usize>| {
            let count = merges_of(positions(team), true).len();
            most_parts.set(most_parts.get().max(count));
            count
        };
        Self {
            hosts: SumPlan::new(hosts.len(), own, &placed.map(term).collect::<Vec<_>>()),
            rounds: rounds.iter().map(of_round).collect(),
            parts_received: most_received(0..hosts.len(), radix, &num_parts),
            most_parts: most_parts.get(),
        }
    }
}

/// Does the `merges` that need no earlier term. Returns each subtree, with the merges left to it.
fn subtrees(merges: impl Iterator<Item = usize>) -> Vec<(Subtree, usize)> {
    let (mut sealed, mut open) = (Vec::new(), Vec::<Subtree>::new());
    for (number, merges) in merges.enumerate() {
        let here = merges.min(open.len());
        let mut subtree = open.split_off(open.len() - here).concat();
        subtree.push((number, here));
        match merges - here {
            0 => open.push(subtree),
            left => sealed.push((subtree, left)),
        }
    }
    sealed.extend(open.into_iter().map(|subtree| (subtree, 0)));
    sealed
}
