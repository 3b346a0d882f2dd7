//! What the launcher and the store of partitions tell each other about devices.

use podrun_layout::Inventory;
use serde::{Deserialize, Serialize};

use crate::claims::CurrentClaims;

/// A partition's devices.
#[derive(Clone, Serialize, Deserialize)]
pub struct Reservation {
    /// The partition's name.
    pub name: String,
    /// An id that no other partition has, in any store.
    pub id: String,
    /// Its hosts, in the order of a job's instances.
    pub hosts: Vec<ReservedHost>,
}

/// A partition's devices on one host.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReservedHost {
    /// The name that the host gives itself.
    pub machine: String,
    /// The GPUs' UUIDs.
    pub gpus: Vec<String>,
    /// The cores, if it has no GPUs.
    pub cores: Vec<usize>,
}

impl Reservation {
    /// Returns whether it still has all the devices that it had `before`.
    pub fn covers(&self, before: &Self) -> bool {
        before.hosts.iter().all(|old| {
            self.hosts.iter().filter(|new| new.machine == old.machine).any(|new| {
                old.gpus.iter().all(|gpu| new.gpus.contains(gpu))
                    && old.cores.iter().all(|core| new.cores.contains(core))
            })
        })
    }
}

/// A host's devices, and who uses them.
#[derive(Serialize, Deserialize)]
pub struct HostState {
    /// Its devices, under the name that the host gives itself.
    pub inventory: Inventory,
    /// What running jobs have claimed.
    pub held: CurrentClaims,
    /// Why it may have GPUs that are not in its inventory.
    pub warning: Option<String>,
}

/// What some hosts have said of their devices.
#[derive(Serialize, Deserialize)]
pub struct Inspection {
    /// One for each host, in order.
    pub hosts: Vec<HostState>,
    /// The orphans that a reset has killed. `None` if there was no reset, or a job is in its way.
    pub ended: Option<usize>,
}
