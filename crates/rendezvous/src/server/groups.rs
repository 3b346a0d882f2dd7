//! The server's part in a recovery: it holds the instances' wishes until the launcher answers.

use std::io;
use std::os::fd::AsFd;

use podrun_layout::Instance;
use rustix::net::SendFlags;

use super::Server;
use crate::counters::GroupNews;
use crate::datagram;
use crate::messages::{Reply, Welcome};
use crate::regrouping::{LocalGroup, NewGroup};

impl Server {
    /// Answers the members of `group` that are on this host.
    pub fn form(&mut self, group: NewGroup) -> io::Result<()> {
        let Some(local) = LocalGroup::new(group, self.members.instances())? else { return Ok(()) };
        let (run, has_network) = (local.run(), local.group.network.is_some());
        local.group.network.iter().try_for_each(|network| self.add_network(run, network))?;
        // The members of the group before may go on in that until the replacements have caught up.
        for old in self.groups.drain(..self.groups.len().saturating_sub(1)) {
            self.networks.remove(&old.run());
            self.unclaimed.retain(|&(run, _), _| run != old.run());
        }
        let members = local.group.members[local.here.clone()].to_vec();
        for &instance in &members {
            self.table_of(instance).inspect(|table| table.counters(instance).tell(GroupNews::None));
            let (instances, seat) = (local.here.clone(), local.seat(instance));
            let reply: Reply = Ok(Welcome { instances, has_network, seat, ..self.welcome(run) });
            if let Some(socket) = self.members[instance].awaits_group.take() {
                let table = Some(local.segment.as_fd());
                // If the send fails, the instance has died, and its exit is reported.
                let _ = datagram::send(socket, &reply, table, SendFlags::DONTWAIT);
            }
        }
        self.groups.push(local);
        let has_left = |&one: &Instance| self.status(one).is_none_or(|status| status.has_left);
        let dead: Vec<_> = members.into_iter().filter(has_left).collect();
        dead.into_iter().for_each(|instance| self.leave_groups(instance));
        Ok(())
    }

    /// Tells those that wait for a new group that there is none.
    pub fn refuse_wishes(&mut self) {
        self.members.instances().for_each(|one| self.members[Instance(one)].awaits_group = None);
    }

    /// Gives `news` to all instances.
    pub fn tell(&self, news: GroupNews) {
        for instance in self.members.instances().map(Instance) {
            self.table_of(instance).inspect(|table| table.counters(instance).tell(news));
        }
    }

    /// Lets another process join as `instance`, which has ended.
    pub fn reset(&mut self, instance: Instance) {
        self.tables.values().for_each(|(table, _)| table.reset(instance));
        self.router.iter().for_each(|router| router.reopen_after(1, instance));
        self.members[instance] = Default::default();
    }

    /// Without an agent there is no launcher that would answer.
    pub(super) fn may_regroup(&self, instance: Instance) -> bool {
        self.server.is_none() && self.members.instances().contains(&instance.0)
    }

    pub(super) fn leave_groups(&mut self, instance: Instance) {
        self.members[instance].awaits_group = None;
        for group in &self.groups {
            if let Some(seat) = group.seat(instance) {
                group.table.mark_gone(seat.instance);
                self.close_connections(group.run(), seat.instance);
            }
        }
    }
}
