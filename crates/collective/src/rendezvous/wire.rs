//! The rendezvous messages, and how one travels with a descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use podrun_layout::Instance;
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, UCred, recvmsg, sendmsg, socketpair,
};
use serde::{Deserialize, Serialize};

/// Covers these messages and all that lies in shared memory. A program may be built against
/// another podrun than its launcher, so [`Preamble`] and a [`Reply`]'s error never change.
pub(super) const VERSION: u32 = 2;
const MAX_BYTES: usize = 16 << 10;

/// What every request starts with.
#[derive(Serialize, Deserialize)]
pub(super) struct Preamble {
    pub key: u128,
    pub version: u32,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Answered with the board.
    Join(Instance),
    /// Answered with the same new segment for the first `holders` who ask for it.
    Segment { run: u64, id: u64, bytes: usize, holders: usize },
    /// Answered with a file that holds the job's [`Network`](crate::Network).
    Network,
    /// Answered with the socket on which this instance gets other hosts' connections.
    Inlet { run: u64, owner: Instance },
    /// Not answered.
    Report(Report),
}

/// What a program adds to its job's record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// Named values after a step.
    Metrics(u64, Vec<(String, f64)>),
    /// The name and version of something that it runs on.
    Software(String, String),
}

pub(super) type Reply = Result<Welcome, String>;

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// A script may run several programs in turn. Each instance's nth joins the others' nth.
    pub run: u64,
    pub is_crowded: bool,
    /// Those of this host.
    pub instances: Range<usize>,
    pub has_network: bool,
    /// The instance that serves the rendezvous, where no agent does.
    pub server: Option<Instance>,
}

pub(crate) struct Received {
    pub bytes: Vec<u8>,
    pub descriptor: Option<OwnedFd>,
    /// Present on a socket that asks for credentials.
    pub sender: Option<UCred>,
}

/// Two sockets that keep messages apart, and show each other's end.
pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// Why a message has come without its descriptor.
pub(crate) fn too_many_files() -> io::Error {
    io::Error::other("too many files are open; raise `ulimit -n`")
}

pub(crate) fn send(
    socket: impl AsFd,
    message: &impl Serialize,
    descriptor: Option<BorrowedFd<'_>>,
    flags: SendFlags,
) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let flags = flags | SendFlags::NOSIGNAL;
    retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, flags))?;
    Ok(())
}

pub(crate) fn receive(socket: impl AsFd) -> io::Result<Received> {
    let mut bytes = vec![0; MAX_BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let message = retry_on_intr(|| {
        recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
    })?;
    bytes.truncate(message.bytes);
    let mut received = Received { bytes, descriptor: None, sender: None };
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmRights(descriptors) => {
                received.descriptor = descriptors.last()
            }
            RecvAncillaryMessage::ScmCredentials(sender) => received.sender = Some(sender),
            _ => {}
        }
    }
    Ok(received)
}
