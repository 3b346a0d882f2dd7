//! Sends the launcher's orders and pings to one agent, on a thread of their own.
//!
//! So a launcher that waits for a disk keeps its hosts' leases, and a host that does not read holds
//! up no other.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use crate::link::Link;
use crate::protocol::Order;

/// The launcher pings this often.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);

enum Item {
    Message(Vec<u8>),
    /// It is dropped once all before it are written.
    Flush(Sender<()>),
}

/// It needs no bound: input and output wait for an answer, and other orders are few.
struct Queue(Sender<Item>);

/// Returns a link that never blocks. Pings begin after its first message, which is the login.
pub(crate) fn start(link: Link) -> io::Result<Link> {
    let (sender, items) = mpsc::channel();
    let queued = link.with_writer(Queue(sender));
    thread::Builder::new().spawn(move || send_all(&link, &items)).map(|_| queued)
}

fn send_all(link: &Link, items: &Receiver<Item>) -> io::Result<()> {
    let mut next_ping: Option<Instant> = None;
    loop {
        if next_ping.is_some_and(|due| due <= Instant::now()) {
            next_ping = Some(Instant::now() + HEARTBEAT);
            link.send(&Order::Ping)?;
        }
        let left = |due: Instant| due.saturating_duration_since(Instant::now());
        match items.recv_timeout(next_ping.map_or(Duration::MAX, left)) {
            Ok(Item::Message(bytes)) => {
                link.write(|writer| writer.write_all(&bytes))?;
                next_ping.get_or_insert_with(|| Instant::now() + HEARTBEAT);
            }
            Ok(Item::Flush(waiter)) => drop(waiter),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

impl Write for Queue {
    /// Each call brings one whole message, so that no ping comes in the middle of one.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.send(Item::Message(bytes.into()));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// It gives up on a host that does not read.
    fn flush(&mut self) -> io::Result<()> {
        let (waiter, done) = mpsc::channel();
        drop(self.0.send(Item::Flush(waiter)));
        let _ = done.recv_timeout(5 * HEARTBEAT);
        Ok(())
    }
}
