//! The server: hands out shared memory segments, and marks exited instances in the status table.

mod groups;

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, btree_map};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::time::Instant;

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_process::Handle;
use rustix::buffer::spare_capacity;
use rustix::event::{Timespec, epoll};
use rustix::io::retry_on_intr;
use rustix::net::{SendFlags, bind, sockopt};
use rustix::process::{Pid, Signal, getuid, kill_process};

use crate::address::Address;
use crate::counters::{Counters, InstanceStatus};
use crate::datagram::{self, Received};
use crate::mapping::create_segment;
use crate::members::{Member, Members};
use crate::messages::{self, ClientRequest, Preamble, Reply, Report, Welcome};
use crate::network::Network;
use crate::regrouping::LocalGroup;
use crate::router::Router;
use crate::status_table::{InstanceFailure, StatusTable};

const SOCKET_TOKEN: u64 = u64::MAX;
/// The limit keeps a flood of requests from starving the server's owner of its other work.
const MAX_REQUESTS_AT_ONCE: usize = 1024;
const NO_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// The rendezvous server of one job on one host. Call [`serve`](Self::serve) when it is readable.
pub struct Server {
    address: Address,
    socket: UnixDatagram,
    events: OwnedFd,
    is_crowded: bool,
    members: Members,
    /// By run, or 0 for all of the first group: a segment that holds the encoded [`Network`].
    networks: HashMap<u64, OwnedFd>,
    router: Option<Router>,
    /// The instance in whose process the server runs, or `None` in an agent.
    pub server: Option<Instance>,
    /// The status tables of the runs that some instance is in, or has yet to join.
    tables: BTreeMap<u64, (StatusTable, OwnedFd)>,
    /// Segments by run and id, with the number of holders that have yet to ask.
    unclaimed: HashMap<(u64, u64), (OwnedFd, usize)>,
    reports: Vec<Report>,
    /// The last two groups that were formed after a death, the newer one last.
    groups: Vec<LocalGroup>,
}

impl Server {
    /// Opens a server for this host's `instances`. If `is_crowded`, they spin less when they wait.
    pub fn open(instances: Range<usize>, is_crowded: bool) -> io::Result<Self> {
        let address = Address::random()?;
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_passcred(&socket, true)?;
        bind(&socket, &address.socket()?)?;
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let token = epoll::EventData::new_u64(SOCKET_TOKEN);
        epoll::add(&events, &socket, token, epoll::EventFlags::IN)?;
        let members = Members::new(instances);
        let (networks, router, server, tables, unclaimed, reports, groups) = Default::default();
        Ok(Self {
            address,
            socket,
            events,
            is_crowded,
            members,
            networks,
            router,
            server,
            tables,
            unclaimed,
            reports,
            groups,
        })
    }

    /// Sets how the instances reach other hosts. The TCP transport needs the `router`.
    pub fn connect(&mut self, network: &Network, router: Option<Router>) -> io::Result<()> {
        self.router = router;
        self.add_network(0, network)
    }

    fn add_network(&mut self, run: u64, network: &Network) -> io::Result<()> {
        let bytes = postcard::to_stdvec(network).map_err(io::Error::other)?;
        let mut file = File::from(create_segment(bytes.len())?);
        file.write_all(&bytes)?;
        self.networks.insert(run, file.into());
        Ok(())
    }

    /// What an instance needs in order to join.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The caller promises to call [`ended`](Self::ended) when `pid` exits, which saves a handle.
    pub fn supervise(&mut self, instance: Instance, pid: Pid) {
        self.members[instance].supervised = Some(pid);
    }

    /// Marks `instance` as gone, which fails all who wait for it, now or later. Returns its own
    /// failure, if it had one.
    pub fn ended(&mut self, instance: Instance) -> Option<InstanceFailure> {
        debug!("instance {instance} has exited");
        self.members[instance].has_ended = true;
        self.tables.values().for_each(|(table, _)| table.mark_gone(instance));
        self.close_connections(u32::MAX.into(), instance);
        self.leave_groups(instance);
        match self.groups.iter().rev().find_map(|group| Some((group, group.seat(instance)?))) {
            Some((group, seat)) => group.failure(seat),
            None => self.table_of(instance)?.failure(instance),
        }
    }

    /// The status of the last program that joined as `instance`.
    pub fn status(&self, instance: Instance) -> Option<InstanceStatus> {
        let (table, elapsed) =
            (self.table_of(instance)?, self.members[instance].joined_at?.elapsed());
        Some(table.counters(instance).read(elapsed, table.is_gone(instance)))
    }

    /// The counters of that program.
    pub fn counters(&self, instance: Instance) -> Option<&Counters> {
        Some(self.table_of(instance)?.counters(instance))
    }

    /// Asks `instance` for a last step and a save, instead of sending it `signal`.
    pub fn request_stop(&self, instance: Instance, signal: i32) {
        self.counters(instance).inspect(|counters| counters.request_stop(signal));
    }

    /// Kills the process that joined as `instance`, unless its end has been reported.
    pub fn kill(&self, instance: Instance) {
        match &self.members[instance] {
            Member { joined: Some(process), .. } => _ = process.signal(Signal::KILL),
            Member { supervised: Some(pid), has_ended: false, .. } => {
                _ = kill_process(*pid, Signal::KILL)
            }
            _ => {}
        }
    }

    /// Handles pending requests and exits, without waiting. Returns what programs have reported.
    pub fn serve(&mut self) -> io::Result<Vec<Report>> {
        let mut ready = Vec::with_capacity(64);
        retry_on_intr(|| epoll::wait(&self.events, spare_capacity(&mut ready), Some(&NO_WAIT)))?;
        for token in ready.iter().map(|event| event.data.u64()) {
            if token != SOCKET_TOKEN {
                self.notice_exit(Instance(token as usize));
                continue;
            }
            for _ in 0..MAX_REQUESTS_AT_ONCE {
                let Ok(received) = datagram::receive(&self.socket) else { break };
                self.answer(received);
            }
        }
        Ok(std::mem::take(&mut self.reports))
    }

    /// A request from another user, or with the wrong key, gets no answer.
    fn answer(&mut self, received: Received) {
        let Received { bytes, descriptor: reply_to, sender: Some(sender) } = received else {
            return;
        };
        let Ok((preamble, request)) = postcard::take_from_bytes::<Preamble>(&bytes) else { return };
        if sender.uid != getuid() || preamble.key != self.address.key {
            return debug!("ignored a request from process {}: wrong user or key", sender.pid);
        }
        let request =
            postcard::from_bytes(request).ok().filter(|_| preamble.version == messages::VERSION);
        let granted = match request {
            Some(ClientRequest::Report(report)) => return self.reports.push(report),
            Some(ClientRequest::Join(instance)) => self.join(instance, sender.pid),
            Some(ClientRequest::Segment { run, id, bytes, holders }) => {
                self.segment((run, id), bytes, holders)
            }
            Some(ClientRequest::Regroup(instance, wish)) if self.may_regroup(instance) => {
                self.members[instance].awaits_group = reply_to;
                return self.reports.push(Report::Wish(instance, wish));
            }
            Some(ClientRequest::Regroup(..)) => Err(io::Error::other("it forms no new group")),
            Some(ClientRequest::Network { run }) => self
                .networks
                .get(&run)
                .or(self.networks.get(&0))
                .ok_or_else(no_network)
                .and_then(|file| Ok((0, file.try_clone()?))),
            Some(ClientRequest::AcceptQueue { run, owner }) => {
                let router = self.router.as_ref().ok_or_else(no_network);
                router.and_then(|router| Ok((run, router.take_accept_queue(run, owner)?)))
            }
            None => Err(io::Error::other(format!(
                "the launcher is podrun {}, and this program's podrun does not fit it; \
                 use one version for both",
                env!("CARGO_PKG_VERSION")
            ))),
        };
        let (reply, segment): (Reply, _) = match &granted {
            &Ok((run, ref segment)) => (Ok(self.welcome(run)), Some(segment.as_fd())),
            Err(error) => {
                debug!("refused a request from process {}: {error}", sender.pid);
                (Err(error.to_string()), None)
            }
        };
        // If the send fails, the client has gone, or sees its socket close.
        let _ =
            reply_to.map(|reply_to| datagram::send(reply_to, &reply, segment, SendFlags::DONTWAIT));
    }

    fn welcome(&self, run: u64) -> Welcome {
        let (instances, has_network) = (self.members.instances(), self.networks.contains_key(&0));
        let Self { is_crowded, server, .. } = *self;
        Welcome { run, is_crowded, instances, has_network, server, seat: None }
    }

    fn close_connections(&self, run: u64, instance: Instance) {
        self.router.iter().for_each(|router| router.close(run, instance));
    }

    fn segment(
        &mut self,
        (run, id): (u64, u64),
        bytes: usize,
        holders: usize,
    ) -> io::Result<(u64, OwnedFd)> {
        let mut entry = match self.unclaimed.entry((run, id)) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry((create_segment(bytes)?, holders)),
        };
        if entry.get().1 <= 1 {
            return Ok((run, entry.remove().0));
        }
        entry.get_mut().1 -= 1;
        Ok((run, entry.get().0.try_clone()?))
    }

    fn join(&mut self, instance: Instance, pid: Pid) -> io::Result<(u64, OwnedFd)> {
        if !self.members.instances().contains(&instance.0) || self.members[instance].has_ended {
            return Err(io::Error::other(format!("it has no running instance {instance}")));
        }
        self.notice_exit(instance);
        if self.table_of(instance).is_some_and(|table| !table.is_gone(instance)) {
            return Err(io::Error::other(format!(
                "instance {instance} has already joined it; join once, and not in a worker \
                 process. Where workers import the program, as from Python 3.14 on, join under \
                 `if __name__ == \"__main__\":`"
            )));
        }
        self.watch(instance, pid)?;
        let run = self.members[instance].run + 1;
        let segment = self.table_segment(run)?;
        self.close_connections(run - 1, instance);
        debug!("process {pid} has joined as instance {instance}, in run {run}");
        self.members[instance].run = run;
        self.members[instance].joined_at = Some(Instant::now());

        let running = self.members.iter().filter(|member| !member.has_ended);
        let oldest = running.map(|member| member.run).min().unwrap_or(run);
        self.tables.retain(|&run, _| run >= oldest);
        self.unclaimed.retain(|&(run, _), _| run >= oldest);
        Ok((run, segment))
    }

    fn table_segment(&mut self, run: u64) -> io::Result<OwnedFd> {
        let (_, segment) = match self.tables.entry(run) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => {
                let instances = self.members.instances();
                let segment = create_segment(StatusTable::bytes(instances.len()))?;
                let table = StatusTable::map(&segment, instances.clone())?;
                let ended = instances.map(Instance).filter(|&one| self.members[one].has_ended);
                ended.for_each(|instance| table.mark_gone(instance));
                entry.insert((table, segment))
            }
        };
        segment.try_clone()
    }

    fn watch(&mut self, instance: Instance, pid: Pid) -> io::Result<()> {
        let member = &mut self.members[instance];
        member.joined = None;
        if member.supervised == Some(pid) {
            return Ok(());
        }
        let mut process = Handle::open(pid)?;
        let token = epoll::EventData::new_u64(instance.0 as u64);
        epoll::add(&self.events, process.watch()?, token, epoll::EventFlags::IN)?;
        member.joined = Some(process);
        Ok(())
    }

    fn notice_exit(&mut self, instance: Instance) {
        if self.members[instance].joined.take_if(|process| process.has_exited()).is_some()
            && let Some(table) = self.table_of(instance)
        {
            debug!("the process that joined as instance {instance} has exited");
            table.mark_gone(instance);
            self.close_connections(self.members[instance].run, instance);
            self.leave_groups(instance);
        }
    }

    fn table_of(&self, instance: Instance) -> Option<&StatusTable> {
        self.tables.get(&self.members[instance].run).map(|(table, _)| table)
    }
}

fn no_network() -> io::Error {
    io::Error::other("the job has no such network")
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use rustix::net::UCred;
    use rustix::process::{Uid, getgid, getpid};

    use super::*;

    /// The answer to a join with the right key. It is injected, since only root can fake a sender.
    fn answer_to(uid: Uid, version: u32) -> Option<Reply> {
        let mut server = Server::open(0..1, false).unwrap();
        let (ours, theirs) = datagram::pair().unwrap();
        let request =
            (Preamble { key: server.address.key, version }, ClientRequest::Join(Instance(0)));
        server.answer(Received {
            bytes: postcard::to_stdvec(&request).unwrap(),
            descriptor: Some(theirs),
            sender: Some(UCred { pid: getpid(), uid, gid: getgid() }),
        });
        postcard::from_bytes(&datagram::receive(ours).unwrap().bytes).ok()
    }

    #[test]
    fn another_user_gets_no_answer_even_with_the_key() {
        assert!(matches!(answer_to(getuid(), messages::VERSION), Some(Ok(_))));
        assert!(answer_to(Uid::from_raw(getuid().as_raw() + 1), messages::VERSION).is_none());
    }

    #[test]
    fn a_program_of_another_version_is_told_so() {
        let answer = answer_to(getuid(), messages::VERSION + 1);
        assert!(matches!(answer, Some(Err(why)) if why.ends_with("use one version for both")));
    }
}
