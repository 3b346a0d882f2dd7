//! An instance's side of the rendezvous.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

use podrun_layout::Instance;
use rustix::net::{SendFlags, connect};

use super::Address;
use super::wire::{self, Preamble, Reply, Report, Request, Welcome};
use crate::datagram;
use crate::net::Network;

#[derive(Clone)]
pub(crate) struct Client {
    address: Address,
    pub run: u64,
    /// Whether the job's threads outnumber the host's cores.
    pub is_crowded: bool,
    /// Those of this host.
    pub instances: Range<usize>,
    has_network: bool,
    server: Option<Instance>,
}

impl Client {
    /// Also returns the board's segment. It does not wait for other instances.
    pub fn join(address: &Address, instance: Instance) -> io::Result<(Self, OwnedFd)> {
        let (Welcome { run, is_crowded, instances, has_network, server }, board) =
            ask(address, &Request::Join(instance))?;
        Ok((Self { address: *address, run, is_crowded, instances, has_network, server }, board))
    }

    pub fn network(&self) -> io::Result<Option<Network>> {
        if !self.has_network {
            return Ok(None);
        }
        let file = File::from(ask(&self.address, &Request::Network)?.1);
        let mut bytes = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut bytes, 0)?;
        postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
    }

    pub fn inlet(&self, owner: Instance) -> io::Result<OwnedFd> {
        Ok(ask(&self.address, &Request::Inlet { run: self.run, owner })?.1)
    }

    /// The instance that served the rendezvous, if one did and has ended.
    pub fn lost_server(&self) -> Option<Instance> {
        let server = self.server?;
        let (socket, name) = (UnixDatagram::unbound().ok()?, self.address.socket().ok()?);
        connect(&socket, &name).is_err().then_some(server)
    }

    pub fn segment(&self, id: u64, bytes: usize, holders: usize) -> io::Result<OwnedFd> {
        Ok(ask(&self.address, &Request::Segment { run: self.run, id, bytes, holders })?.1)
    }

    /// A record is not worth a failure.
    pub fn report(&self, report: Report) {
        let _ = post(&self.address, &Request::Report(report), None);
    }
}

fn post(address: &Address, request: &Request, reply_to: Option<BorrowedFd<'_>>) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    connect(&socket, &address.socket()?).map_err(|_| {
        io::Error::other("its agent is not on this host, or has ended; start it with `podrun run`")
    })?;
    let preamble = Preamble { key: address.key, version: wire::VERSION };
    datagram::send(&socket, &(preamble, request), reply_to, SendFlags::empty())
}

/// If the server ends or turns us away, our reply socket closes, so this wait ends too.
fn ask(address: &Address, request: &Request) -> io::Result<(Welcome, OwnedFd)> {
    let (ours, theirs) = datagram::pair()?;
    post(address, request, Some(theirs.as_fd()))?;
    drop(theirs);

    let received = datagram::receive(&ours)?;
    match (postcard::from_bytes::<Reply>(&received.bytes), received.descriptor) {
        (Ok(Ok(welcome)), Some(segment)) => Ok((welcome, segment)),
        (Ok(Ok(_)), None) => Err(datagram::too_many_files()),
        (Ok(Err(refusal)), _) => Err(io::Error::other(refusal)),
        (Err(_), _) => Err(io::Error::other(
            "its agent did not answer; it admits only the user and the job that started it",
        )),
    }
}
