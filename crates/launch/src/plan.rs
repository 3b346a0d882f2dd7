//! The layout of a dry run, which starts no instance and logs in to no host.

use podrun_layout::hosts::ListedHost;
use podrun_layout::{Core, InstanceCount, Inventory, Layout};

use crate::inbox::Inbox;
use crate::setup::{Demand, Setup, cannot_start};
use crate::{Outcome, Program, refusal};

/// So many that only a host's slots limit `-n auto`.
const ASSUMED_CORES: usize = 1 << 24;

/// What a job would be given.
pub struct Plan {
    /// Who would run where.
    pub layout: Layout,
    /// If not, the layout's devices, cores and threads mean nothing.
    pub knows_devices: bool,
    /// What the job would warn of.
    pub warnings: Vec<String>,
}

/// Where that takes no login, it does all that [`launch`](crate::launch) does before the start.
pub fn plan(demand: &Demand, program: Option<&Program>) -> Result<Plan, Outcome> {
    if !demand.hosts.is_by_srun && demand.hosts.others().next().is_some() {
        return from_names(demand);
    }
    let inbox = &Inbox::open().map_err(cannot_start)?;
    let setup = Setup { program, uses_gpus: demand.uses_gpus, ..Setup::new(&demand.hosts, inbox) };
    let ready = setup.prepare(demand.request, &demand.access, false)?;
    Ok(Plan { layout: ready.layout, knows_devices: true, warnings: ready.warnings })
}

fn from_names(Demand { request, hosts, .. }: &Demand) -> Result<Plan, Outcome> {
    let follows_devices = request.instances == InstanceCount::Auto && request.replicas.is_none();
    if follows_devices && hosts.list.iter().any(|host| host.slots.wanted.is_none()) {
        return Err(refusal(
            "`-n auto` counts the hosts' devices, and --dry-run logs in to no host; give a number, \
             or see the devices with `podrun doctor`",
        ));
    }
    let assumed = |host: &ListedHost| Inventory {
        name: host.name.clone(),
        cores: vec![Core { node: 0, physical: 0, id: 0 }],
        usable_cores: ASSUMED_CORES,
        gpus: Vec::new(),
        slots: host.slots,
    };
    let inventories: Vec<_> = hosts.list.iter().map(assumed).collect();
    let layout = podrun_layout::plan(request, &inventories).map_err(refusal)?;
    let warning = "`-n auto` takes fewer instances on a host that has fewer devices than slots";
    let warnings = follows_devices.then(|| warning.into()).into_iter().collect();
    Ok(Plan { layout, knows_devices: false, warnings })
}
