//! Abstract Unix sockets between one user's processes. They have no file, so they leave none
//! behind, and have no permissions: each end checks the other.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::{io, thread};

use rustix::net::sockopt::socket_peercred;
use rustix::process::getuid;

/// Returns a listener and its name. Check each connection with [`is_same_user`].
pub fn listen(purpose: &str) -> io::Result<(UnixListener, String)> {
    let name = format!("podrun-{purpose}-{:016x}", podrun_net::random_id()?);
    Ok((listen_as(&name)?, name))
}

/// Listens, and gives our user's connections to `handle`, in turn on one thread. Returns the name.
/// An error ends only its connection.
pub fn serve(
    purpose: &str,
    handle: impl Fn(UnixStream) -> io::Result<()> + Send + 'static,
) -> io::Result<String> {
    let (listener, name) = listen(purpose)?;
    let accept = move || {
        let streams = listener.incoming().map_while(Result::ok).filter(is_same_user);
        streams.map(handle).for_each(drop);
    };
    thread::Builder::new().spawn(accept).map(|_| name)
}

/// Like [`listen`], where the name is known beforehand.
pub fn listen_as(name: &str) -> io::Result<UnixListener> {
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

/// Connects to the listener called `name`, if it is our user's.
pub fn connect(name: &str) -> io::Result<UnixStream> {
    let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    let other_user = || io::Error::other("another user answers in its place");
    Some(stream).filter(is_same_user).ok_or_else(other_user)
}

/// Returns whether the peer runs as our user.
pub fn is_same_user(stream: &UnixStream) -> bool {
    socket_peercred(stream).is_ok_and(|peer| peer.uid == getuid())
}
