//! Sends our stdin to an instance 0 on another host, one chunk at a time.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use podrun_protocol::{AgentCommand, Link};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

const CHUNK_BYTES: usize = 16 << 10;
/// A job in the background cannot read its terminal, and tries again after this long.
const PAUSE: Duration = Duration::from_millis(200);

/// It outlasts a restart, since a blocking read cannot be cancelled.
#[derive(Default)]
pub(crate) struct StdinForwarder(Option<Sender<Link>>);

impl StdinForwarder {
    /// Lets one more chunk go to `link`.
    pub fn allow(&mut self, link: Link) {
        let start = || {
            let (sender, links) = mpsc::channel();
            let _ = thread::Builder::new().spawn(move || pass_on(&links));
            sender
        };
        let _ = self.0.get_or_insert_with(start).send(link);
    }
}

/// Waits for the next chunk of stdin, which is empty at its end.
pub fn read_stdin() -> Vec<u8> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while let Err(Errno::IO | Errno::AGAIN | Errno::INTR) =
        rustix::io::read(rustix::stdio::stdin(), spare_capacity(&mut chunk))
    {
        thread::sleep(PAUSE);
    }
    chunk
}

fn pass_on(links: &Receiver<Link>) {
    for link in links {
        let chunk = read_stdin();
        let _ = links.try_iter().last().unwrap_or(link).send(&AgentCommand::Stdin(chunk));
    }
}
