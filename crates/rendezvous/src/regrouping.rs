//! How the instances that have survived a death form a new group.
//!
//! A new group is a job of its own to the collectives, in which its members count from 0. An
//! instance keeps its counters, and its number towards the launcher and the user.

use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use podrun_layout::Instance;
use serde::{Deserialize, Serialize};

use crate::mapping::create_segment;
use crate::network::Network;
use crate::status_table::{InstanceFailure, StatusTable};

/// What an instance says as it waits for a new group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wish {
    /// One of its calls has failed.
    Recover {
        /// How far it has come. Only those that have come equally far can go on together.
        position: u64,
        /// The error of that call.
        error: String,
        /// Why its program cannot go on in place.
        obstacle: Option<String>,
    },
    /// It can hand its state to the replacements now.
    Admit {
        /// As for `Recover`.
        position: u64,
    },
    /// It is a replacement, and is ready for the state.
    Join,
}

/// What a new group is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// The members save, and end.
    Save,
    /// They train on, until the replacements are ready.
    Train,
    /// They train until they can hand their state over, and wait for the replacements there.
    Await,
    /// All instances are in it again.
    Whole,
}

/// The launcher's answer to the wishes.
#[derive(Clone, Serialize, Deserialize)]
pub struct NewGroup {
    /// Counts the attempt's groups from 1.
    pub number: u64,
    /// What it is for.
    pub purpose: Purpose,
    /// In ascending order.
    pub members: Vec<Instance>,
    /// The members' replicas.
    pub num_replicas: usize,
    /// See [`AttemptInfo::generation`](crate::AttemptInfo::generation).
    pub generation: usize,
    /// The hosts that have members, with the members' new numbers.
    pub network: Option<Network>,
}

/// One member's place in a new group.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "they are those of `NewGroup`")]
pub struct Seat {
    pub instance: Instance,
    pub num_instances: usize,
    pub num_replicas: usize,
    pub generation: usize,
    pub purpose: Purpose,
}

/// What the server keeps of a new group.
pub(crate) struct LocalGroup {
    pub group: NewGroup,
    /// The new numbers of this host's members.
    pub here: Range<usize>,
    pub table: StatusTable,
    pub segment: OwnedFd,
}

/// The group to which `run` belongs. The instances' programs count their runs in group 0.
pub(crate) fn group_of(run: u64) -> u64 {
    run >> 32
}

impl LocalGroup {
    /// `None` if none of the host's `instances` is a member.
    pub fn new(group: NewGroup, instances: Range<usize>) -> io::Result<Option<Self>> {
        let number = |edge| group.members.partition_point(|one| one.0 < edge);
        let here = number(instances.start)..number(instances.end);
        if here.is_empty() {
            return Ok(None);
        }
        let segment = create_segment(StatusTable::bytes(here.len()))?;
        let table = StatusTable::map(&segment, here.clone())?;
        Ok(Some(Self { group, here, table, segment }))
    }

    pub fn run(&self) -> u64 {
        self.group.number << 32
    }

    pub fn seat(&self, instance: Instance) -> Option<Seat> {
        let NewGroup { ref members, num_replicas, generation, purpose, .. } = self.group;
        let instance = Instance(members.binary_search(&instance).ok()?);
        Some(Seat { instance, num_instances: members.len(), num_replicas, generation, purpose })
    }

    /// The failure of the member with that `seat`, with the culprit's lasting number.
    pub fn failure(&self, seat: Seat) -> Option<InstanceFailure> {
        let InstanceFailure { culprit, message } = self.table.failure(seat.instance)?;
        let culprit = culprit.and_then(|one| self.group.members.get(one.0).copied());
        Some(InstanceFailure { culprit, message })
    }
}
