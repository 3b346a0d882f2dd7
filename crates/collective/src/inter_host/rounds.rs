//! Which hosts swap frames in each round of a [`Butterfly`](super::butterfly::Butterfly). Pure.
//!
//! Teams are halved as the tree of additions is, so a team's sum is often a single subtree.

use std::ops::Range;

use crate::transport::Lane;
use crate::tree::halves;

/// One round, as one host sees it.
pub(crate) struct Round {
    /// The hosts of the teams that merge, in ascending order.
    pub teams: Vec<Range<usize>>,
    /// The index of this host's team.
    pub own: usize,
    /// For each of the other teams, the host whose frame comes here.
    pub sources: Vec<(usize, Lane)>,
    pub targets: Vec<(usize, Lane)>,
}

/// The teams that make up `hosts`: at most `radix`, which is a power of two. Their sizes differ by
/// one at most.
fn split(hosts: Range<usize>, radix: usize) -> Vec<Range<usize>> {
    if radix == 1 || hosts.len() == 1 {
        return vec![hosts];
    }
    halves(&hosts).into_iter().flat_map(|half| split(half, radix / 2)).collect()
}

/// The rounds of `host`, from the first.
pub(crate) fn rounds(mut hosts: Range<usize>, host: usize, radix: usize) -> Vec<Round> {
    let mut rounds = Vec::new();
    while hosts.len() > 1 {
        let teams = split(hosts, radix);
        let own = teams.partition_point(|team| team.end <= host);
        hosts = teams[own].clone();
        let (place, mut sources, mut targets) = (host - hosts.start, Vec::new(), Vec::new());
        for team in teams.iter().filter(|&team| *team != hosts) {
            if place < team.len() {
                sources.push((team.start + place, Lane::PAIR));
                targets.push((team.start + place, Lane::PAIR));
            } else {
                sources.push((team.end - 1, Lane::ONE_WAY));
            }
            // A longer team's last host has no partner, and is served by our last.
            if host + 1 == hosts.end && team.len() > hosts.len() {
                targets.push((team.end - 1, Lane::ONE_WAY));
            }
        }
        rounds.push(Round { teams, own, sources, targets });
    }
    rounds.reverse();
    rounds
}

/// The most that any host receives in all its rounds, where a team's frame has the `size` given.
pub(crate) fn most_received(
    hosts: Range<usize>,
    radix: usize,
    size: &impl Fn(&Range<usize>) -> usize,
) -> usize {
    if hosts.len() == 1 {
        return 0;
    }
    let teams = split(hosts, radix);
    let total: usize = teams.iter().map(size).sum();
    let of_team = |team: Range<usize>| total - size(&team) + most_received(team, radix, size);
    teams.into_iter().map(of_team).max().unwrap_or(0)
}
