//! Sends our stdin to an instance 0 on another host, or to a debugger, one chunk at a time.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use podrun_layout::Instance;
use podrun_protocol::{AgentCommand, Link};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

const CHUNK_BYTES: usize = 16 << 10;
/// A job in the background cannot read its terminal, and tries again after this long.
const PAUSE: Duration = Duration::from_millis(200);

/// Who is waiting for a chunk: instance 0, or else a debugger.
struct Reader {
    link: Link,
    debugger: Option<Instance>,
}

/// It outlasts a restart, since a blocking read cannot be cancelled.
#[derive(Default)]
pub(crate) struct StdinForwarder(Option<Sender<Reader>>);

impl StdinForwarder {
    /// Lets one more chunk go to `link`.
    pub fn allow(&mut self, link: Link) {
        self.add(Reader { link, debugger: None });
    }

    /// Lets the next chunk go to a debugger, whoever else is waiting.
    pub fn allow_debugger(&mut self, link: Link, instance: Instance) {
        self.add(Reader { link, debugger: Some(instance) });
    }

    fn add(&mut self, reader: Reader) {
        let start = || {
            let (sender, readers) = mpsc::channel();
            let _ = thread::Builder::new().spawn(move || pass_on(&readers));
            sender
        };
        let _ = self.0.get_or_insert_with(start).send(reader);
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

fn pass_on(readers: &Receiver<Reader>) {
    let mut passed_over = None;
    while let Some(first) = passed_over.take().or_else(|| readers.recv().ok()) {
        let chunk = read_stdin();
        let all = [first].into_iter().chain(readers.try_iter());
        let (mut debuggers, mut others): (Vec<_>, Vec<_>) =
            all.partition(|one| one.debugger.is_some());
        let Some(Reader { link, debugger }) = debuggers.pop().or_else(|| others.pop()) else {
            return;
        };
        passed_over = others.pop().filter(|_| debugger.is_some());
        let _ = link.send(&match debugger {
            Some(instance) => AgentCommand::DebuggerInput(instance, chunk),
            None => AgentCommand::Stdin(chunk),
        });
    }
}
