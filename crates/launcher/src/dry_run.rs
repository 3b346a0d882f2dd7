//! The layout of a dry run, which starts no instance and logs in to no host.

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_layout::{Core, InstanceCount, Inventory, Layout, Request};
use podrun_protocol::Program;

use crate::inbox::Inbox;
use crate::setup::session::Setup;
use crate::setup::{Prepared, prepare};
use crate::spec::Resources;

/// So many cores are assumed that only a host's slots limit `-n auto`.
const ASSUMED_CORES: usize = 1 << 24;

/// What a job would be given.
pub struct DryRun {
    /// Who would run where.
    pub layout: Layout,
    /// Whether the hosts were asked. If not, the layout's devices, cores and threads mean nothing.
    pub knows_devices: bool,
    /// What the job would warn of.
    pub warnings: Vec<String>,
}

/// Does all that [`launch`](crate::launch) does before the start, unless that would take a login.
pub fn dry_run(resources: &Resources, program: Option<&Program>) -> Result<DryRun, Error> {
    if !(resources.hosts.new_engine)().uses_scheduler() && resources.hosts.others().next().is_some()
    {
        return from_names(resources);
    }
    let inbox = &Inbox::open()?;
    let setup =
        Setup { program, uses_gpus: resources.uses_gpus, ..Setup::new(&resources.hosts, inbox) };
    let Prepared { layout, warnings, .. } = prepare(&setup, resources, false)?;
    Ok(DryRun { layout, knows_devices: true, warnings })
}

/// Returns the layout that the hosts' names and slots give, unless it follows their devices.
pub fn assumed_layout(resources: &Resources) -> Option<Result<Layout, Error>> {
    (!follows_devices(&resources.request)).then(|| Ok(from_names(resources)?.layout))
}

fn follows_devices(request: &Request) -> bool {
    request.instances == InstanceCount::Auto && request.replicas.is_none()
}

pub(crate) fn from_names(Resources { request, hosts, .. }: &Resources) -> Result<DryRun, Error> {
    let follows_devices = follows_devices(request);
    if follows_devices && hosts.list.iter().any(|host| host.slots.wanted.is_none()) {
        return Err(Error::usage(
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
    let layout = podrun_layout::plan(request, &inventories).map_err(Error::usage)?;
    let warning = "`-n auto` takes fewer instances on a host that has fewer devices than slots";
    let warnings = follows_devices.then(|| warning.into()).into_iter().collect();
    Ok(DryRun { layout, knows_devices: false, warnings })
}
