//! An instance's side of the rendezvous.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

use podrun_layout::Instance;
use rustix::net::{SendFlags, connect};

use crate::address::Address;
use crate::datagram;
use crate::messages::{self, ClientRequest, Preamble, Reply, Report, Welcome};
use crate::network::Network;
use crate::regrouping::{Seat, Wish};

/// An instance that has joined its job.
#[derive(Clone)]
pub struct Client {
    address: Address,
    /// Which of the instance's programs this is, counted from 1. A script may run several in turn.
    pub run: u64,
    /// Whether the job's threads outnumber the host's cores.
    pub is_crowded: bool,
    /// The instances on this host.
    pub instances: Range<usize>,
    has_network: bool,
    server: Option<Instance>,
}

impl Client {
    /// Joins without waiting for the other instances. Also returns the status table's segment.
    pub fn join(address: &Address, instance: Instance) -> io::Result<(Self, OwnedFd)> {
        let (welcome, table) = call(address, &ClientRequest::Join(instance))?;
        Ok((Self::new(*address, welcome), table))
    }

    /// Waits until the launcher has formed a new group, and joins that. It is an error if there is
    /// none for `instance`.
    pub fn regroup(&self, instance: Instance, wish: Wish) -> io::Result<(Self, OwnedFd, Seat)> {
        let (welcome, table) = call(&self.address, &ClientRequest::Regroup(instance, wish))?;
        let seat = welcome.seat.ok_or(io::ErrorKind::InvalidData)?;
        Ok((Self::new(self.address, welcome), table, seat))
    }

    fn new(address: Address, welcome: Welcome) -> Self {
        let Welcome { run, is_crowded, instances, has_network, server, .. } = welcome;
        Self { address, run, is_crowded, instances, has_network, server }
    }

    /// How to reach the other hosts, or `None` if shared memory carries everything.
    pub fn network(&self) -> io::Result<Option<Network>> {
        if !self.has_network {
            return Ok(None);
        }
        let file = File::from(call(&self.address, &ClientRequest::Network { run: self.run })?.1);
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
    }

    /// The Unix socket on which the router passes `owner` its incoming TCP connections.
    pub fn accept_queue(&self, owner: Instance) -> io::Result<OwnedFd> {
        Ok(call(&self.address, &ClientRequest::AcceptQueue { run: self.run, owner })?.1)
    }

    /// The instance that served the rendezvous, if one did and has ended.
    pub fn lost_server(&self) -> Option<Instance> {
        let server = self.server?;
        let (socket, name) = (UnixDatagram::unbound().ok()?, self.address.socket().ok()?);
        connect(&socket, &name).is_err().then_some(server)
    }

    /// A shared memory segment. The first `holders` instances that ask for `id` get the same one.
    pub fn segment(&self, id: u64, bytes: usize, holders: usize) -> io::Result<OwnedFd> {
        Ok(call(&self.address, &ClientRequest::Segment { run: self.run, id, bytes, holders })?.1)
    }

    /// Sends `report` to the agent. Errors are ignored: the job's record is not worth a failure.
    pub fn report(&self, report: Report) {
        let _ = send(&self.address, &ClientRequest::Report(report), None);
    }
}

fn send(
    address: &Address,
    request: &ClientRequest,
    reply_to: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    connect(&socket, &address.socket()?).map_err(|_| {
        io::Error::other("its agent is not on this host, or has ended; start it with `podrun run`")
    })?;
    let preamble = Preamble { key: address.key, version: messages::VERSION };
    datagram::send(&socket, &(preamble, request), reply_to, SendFlags::empty())
}

/// Sends `request` and waits for the reply. If the server exits or ignores the request, the reply
/// socket closes, so the wait ends too.
fn call(address: &Address, request: &ClientRequest) -> io::Result<(Welcome, OwnedFd)> {
    let (ours, theirs) = datagram::pair()?;
    send(address, request, Some(theirs.as_fd()))?;
    drop(theirs);

    let received = datagram::receive(&ours)?;
    match (postcard::from_bytes::<Reply>(&received.bytes), received.descriptor) {
        (Ok(Ok(welcome)), Some(segment)) => Ok((welcome, segment)),
        (Ok(Ok(_)), None) => Err(datagram::too_many_files()),
        (Ok(Err(error)), _) => Err(io::Error::other(error)),
        (Err(_), _) => Err(io::Error::other(
            "its agent did not answer; it admits only the user and the job that started it",
        )),
    }
}
