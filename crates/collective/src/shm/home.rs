//! What an instance keeps from its first group, in whichever group it is after a death.

use std::process;
use std::sync::Arc;

use podrun_layout::Instance;
use podrun_log::debug;
use podrun_rendezvous::{Client, Counters, StatusTable};

/// The instance leaves the job when this is dropped.
pub(crate) struct Home {
    /// The number by which the launcher knows it.
    pub instance: Instance,
    /// The table in which its agent reads its counters.
    pub table: Arc<StatusTable>,
    /// `None` in a job of one without a launcher.
    pub client: Option<Client>,
    process_id: u32,
}

impl Home {
    pub fn new(instance: Instance, table: Arc<StatusTable>, client: Option<Client>) -> Arc<Self> {
        Arc::new(Self { instance, table, client, process_id: process::id() })
    }

    /// A forked child has a copy of this, but its exit is not the instance's.
    pub fn is_in_own_process(&self) -> bool {
        process::id() == self.process_id
    }

    pub fn counters(&self) -> &Counters {
        self.table.counters(self.instance)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if self.is_in_own_process() {
            debug!("leaving the job");
            self.table.mark_gone(self.instance);
        }
    }
}
