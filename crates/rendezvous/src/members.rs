//! What the rendezvous knows of each instance of its host.

use std::ops::{Index, IndexMut, Range};
use std::os::fd::OwnedFd;
use std::time::Instant;

use podrun_layout::Instance;
use podrun_process::Handle;
use rustix::process::Pid;

#[derive(Default)]
pub(crate) struct Member {
    /// The last run that it joined, counted from 1.
    pub run: u64,
    pub joined_at: Option<Instant>,
    /// The process whose exit the server's owner will report.
    pub supervised: Option<Pid>,
    /// The process that joined, if it is not the supervised one: a script may have started it.
    pub joined: Option<Handle>,
    pub has_ended: bool,
    /// The socket on which it waits for a new group.
    pub awaits_group: Option<OwnedFd>,
}

pub(crate) struct Members {
    first: usize,
    all: Vec<Member>,
}

impl Members {
    pub fn new(instances: Range<usize>) -> Self {
        Self { first: instances.start, all: instances.map(|_| Member::default()).collect() }
    }

    pub fn instances(&self) -> Range<usize> {
        self.first..self.first + self.all.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.all.iter()
    }
}

impl Index<Instance> for Members {
    type Output = Member;

    fn index(&self, instance: Instance) -> &Member {
        &self.all[instance.0 - self.first]
    }
}

impl IndexMut<Instance> for Members {
    fn index_mut(&mut self, instance: Instance) -> &mut Member {
        &mut self.all[instance.0 - self.first]
    }
}
