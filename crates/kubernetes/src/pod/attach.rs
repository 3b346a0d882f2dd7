//! What `kubectl exec` runs in the launcher's pod: it joins its stdin and stdout to the pod's socket.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;

use podrun_process::user_socket;

use crate::in_background;
use crate::messages::CLIENTS;

/// Returns when the socket has ended.
pub fn serve_attach() -> io::Result<()> {
    let stream = user_socket::connect(CLIENTS)?;
    let writer = stream.try_clone()?;
    in_background(move || {
        let _ = copy(&mut io::stdin(), &mut &writer);
        writer.shutdown(Shutdown::Write)
    })?;
    // Rust's stdout would hold back what follows the last line feed.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    copy(&mut &stream, &mut stdout)
}

/// With known types, `io::copy` would splice, and that keeps a pipe locked while it waits.
fn copy(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<()> {
    io::copy(from, to).map(drop)
}
