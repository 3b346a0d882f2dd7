//! Reads the instances' output, one chunk per pipe until the launcher asks for more.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use podrun_layout::Instance;
use podrun_protocol::{CHUNK_BYTES, OutputSource};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::{Errno, ioctl_fionbio, ioctl_fionread, read, retry_on_intr};

const ONCE: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);

/// Its descriptor is readable when one of its pipes is.
pub(crate) struct Pipes {
    events: OwnedFd,
    open: BTreeMap<OutputSource, OwnedFd>,
    /// Whether a pipe is paused after each chunk.
    pauses: bool,
}

impl Pipes {
    pub fn new() -> io::Result<Self> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Self { events, open: BTreeMap::new(), pauses: true })
    }

    pub fn add(&mut self, source: OutputSource, pipe: OwnedFd) -> io::Result<()> {
        ioctl_fionbio(&pipe, true)?;
        epoll::add(&self.events, &pipe, token(source), ONCE)?;
        self.open.insert(source, pipe);
        Ok(())
    }

    pub fn sources(&self) -> Vec<OutputSource> {
        self.open.keys().copied().collect()
    }

    pub fn resume(&self, source: OutputSource) -> io::Result<()> {
        let Some(pipe) = self.open.get(&source) else { return Ok(()) };
        Ok(epoll::modify(&self.events, pipe, token(source), ONCE)?)
    }

    /// Resumes all pipes for good, since nobody is left to ask for more.
    pub fn stop_pausing(&mut self) -> io::Result<()> {
        self.pauses = false;
        self.open.keys().try_for_each(|&source| self.resume(source))
    }

    /// Reads one chunk from each pipe that has one. Those pipes are then paused.
    pub fn read_ready(&mut self) -> io::Result<Vec<(OutputSource, Vec<u8>)>> {
        let mut ready = Vec::with_capacity(64);
        let now = Timespec::default();
        retry_on_intr(|| epoll::wait(&self.events, spare_capacity(&mut ready), Some(&now)))?;
        let mut chunks = Vec::new();
        for token in ready.iter().map(|event| event.data.u64() as usize) {
            let source = OutputSource::both(Instance(token / 2))[token % 2];
            let chunk = self.read_chunk(source);
            if chunk.is_none() || !self.pauses {
                self.resume(source)?;
            }
            chunks.extend(chunk.map(|chunk| (source, chunk)));
        }
        Ok(chunks)
    }

    /// Reads what the pipe holds now, paused or not. A child that goes on writing cannot keep us
    /// here.
    pub fn read_all(&mut self, source: OutputSource) -> Vec<Vec<u8>> {
        let held = self.open.get(&source).and_then(|pipe| ioctl_fionread(pipe).ok()).unwrap_or(0);
        (0..(held as usize).div_ceil(CHUNK_BYTES)).map_while(|_| self.read_chunk(source)).collect()
    }

    fn read_chunk(&mut self, source: OutputSource) -> Option<Vec<u8>> {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match read(self.open.get(&source)?, spare_capacity(&mut chunk)) {
            Ok(1..) => return Some(chunk),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => drop(self.open.remove(&source)),
        }
        None
    }
}

impl AsFd for Pipes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

fn token(source: OutputSource) -> EventData {
    EventData::new_u64(2 * source.instance.0 as u64 + source.stream as u64)
}
