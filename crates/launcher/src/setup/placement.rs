//! Plans a job on the devices that partitions and other jobs leave to it. Pure.

use std::collections::BTreeMap;

use podrun_devices::claims::{ClaimRequest, CurrentClaims};
use podrun_devices::reservation::{Reservation, ReservedHost};
use podrun_layout::text::counted;
use podrun_layout::{Core, Gpu, Inventory, Layout, PlanError, Request, plan};

use super::footprint::OwnClaims;
use crate::host_names;

/// A host's devices, and which of them are taken.
#[derive(Clone)]
pub(super) struct DeviceUsage<'a> {
    /// Its devices, under the name by which the user has listed it.
    pub inventory: Inventory,
    /// The name that it gives itself.
    pub machine: &'a str,
    pub held: &'a CurrentClaims,
    /// The partition to which `inventory` has been restricted.
    pub partition: Option<&'a str>,
}

pub(super) struct DevicePlan {
    pub layout: Layout,
    /// The hosts on which the job shares cores with others, and how many are free there.
    pub contended: BTreeMap<String, usize>,
    pub claims: OwnClaims,
}

pub(super) enum Shortage {
    Permanent(String),
    /// Waiting may help.
    Busy(String),
}

impl<'a> DeviceUsage<'a> {
    /// Leaves it only the devices that `partition` has here.
    pub fn restrict_to(&mut self, partition: &'a str, own: &ReservedHost) -> Result<(), Shortage> {
        self.partition = Some(partition);
        let Inventory { name, gpus, cores, usable_cores, .. } = &mut self.inventory;
        if let Some(absent) = own.gpus.iter().find(|&uuid| gpus.iter().all(|one| one.uuid != *uuid))
        {
            return Err(Shortage::Permanent(format!(
                "partition {partition} has {absent}, which host {name} does not offer; unset \
                 CUDA_VISIBLE_DEVICES, or resize the partition"
            )));
        }
        gpus.retain(|gpu| own.gpus.contains(&gpu.uuid));
        if cores.iter().any(|core| own.cores.contains(&core.id)) {
            cores.retain(|core| own.cores.contains(&core.id));
            *usable_cores = cores.len().min(*usable_cores);
        }
        Ok(())
    }

    /// Returns the partition or the job that has `gpu`.
    fn owner(&self, gpu: &Gpu, others: &[Reservation]) -> Option<String> {
        let has = |one: &&Reservation| one.hosts.iter().any(|host| host.gpus.contains(&gpu.uuid));
        let partition = others.iter().find(has).map(|one| format!("partition {}", one.name));
        partition.or_else(|| self.held.holder(&gpu.uuid).map(String::from))
    }

    fn free_gpus(&self, others: &[Reservation]) -> Vec<Gpu> {
        let is_free = |gpu: &&Gpu| self.owner(gpu, others).is_none();
        self.inventory.gpus.iter().filter(is_free).cloned().collect()
    }

    fn free_cores(&self, others: &[Reservation]) -> Vec<Core> {
        let here =
            others.iter().flat_map(|one| &one.hosts).filter(|one| one.machine == self.machine);
        let mut taken = self.held.cores.clone();
        taken.extend(here.flat_map(|host| &host.cores));
        self.inventory.cores.iter().filter(|core| !taken.contains(&core.id)).copied().collect()
    }

    fn shortage(&self, needed: usize, others: &[Reservation]) -> Shortage {
        let gpus = &self.inventory.gpus;
        let owned = gpus.iter().filter_map(|gpu| Some((self.owner(gpu, others)?, &*gpu.cuda_name)));
        let owners = host_names::grouped(owned).into_iter();
        let owners: Vec<_> =
            owners.map(|(owner, gpus)| format!("{owner} has GPU {}", gpus.join(","))).collect();
        Shortage::Busy(format!(
            "the job needs {needed} of the {} on host {}, but {}",
            counted(gpus.len(), "GPU"),
            self.inventory.name,
            owners.join(", and ")
        ))
    }

    /// Returns what to claim here for `layout`.
    pub fn wanted(&self, layout: &Layout) -> ClaimRequest {
        let Some(host) = layout.hosts.iter().find(|host| host.name == self.inventory.name) else {
            return ClaimRequest::default();
        };
        let gpus = self.inventory.gpus.iter().filter(|gpu| host.gpus.contains(&gpu.cuda_name));
        let exclusive = gpus.map(|gpu| gpu.uuid.clone()).collect();
        ClaimRequest { exclusive, cores: host.claimed_cores.clone() }
    }
}

/// `share` is the number of hosts that are left, and the number that were listed.
pub(super) fn place(
    request: Request,
    share: (usize, usize),
    all: &[DeviceUsage<'_>],
    others: &[Reservation],
) -> Result<DevicePlan, Shortage> {
    let partition = all.iter().find_map(|devices| devices.partition);
    let permanent = |error: PlanError| {
        Shortage::Permanent(match (error, partition) {
            (PlanError::TooFewGpus { host, needed, .. }, Some(name)) => format!(
                "the job needs {needed} GPUs on host {host}, and partition {name} has fewer there; \
                 ask for fewer, add --share-gpus, or resize the partition"
            ),
            (error, _) => error.to_string(),
        })
    };
    let mut hosts: Vec<_> = all.iter().map(|devices| devices.inventory.clone()).collect();
    let request = match plan(&request, &hosts) {
        // Cores can be shared, but the hosts that are left may have too little of the rest.
        Err(
            PlanError::TooFewGpus { .. }
            | PlanError::TooFewSlots { .. }
            | PlanError::HostLimit { .. },
        ) if share.0 < share.1 => request.scaled(share.0, share.1),
        _ => request,
    };
    plan(&request, &hosts).map_err(permanent)?;

    let indices: BTreeMap<_, _> = all.iter().map(|one| &*one.inventory.name).zip(0..).collect();
    let free: Vec<_> =
        all.iter().map(|one| (one.free_gpus(others), one.free_cores(others))).collect();
    for (host, (gpus, cores)) in hosts.iter_mut().zip(&free) {
        // A host without any GPUs would be planned as a host of cores.
        if !gpus.is_empty() {
            host.gpus.clone_from(gpus);
        }
        if !cores.is_empty() {
            (host.usable_cores, host.cores) = (host.usable_cores.min(cores.len()), cores.clone());
        }
    }
    let on_free = plan(&request, &hosts).map_err(|error| match error {
        PlanError::TooFewGpus { host, needed, .. } => all[indices[&*host]].shortage(needed, others),
        other => permanent(other),
    })?;
    let mut contended = BTreeMap::new();
    for planned in &on_free.hosts {
        let index: usize = indices[&*planned.name];
        let (devices, (gpus, cores)) = (&all[index], &free[index]);
        if gpus.len() < planned.gpus.len() {
            return Err(devices.shortage(planned.gpus.len(), others));
        }
        if cores.len() < planned.wanted_cores.min(devices.inventory.cores.len()) {
            hosts[index] = Inventory { gpus: gpus.clone(), ..devices.inventory.clone() };
            contended.insert(planned.name.clone(), cores.len());
        }
    }
    let layout =
        if contended.is_empty() { on_free } else { plan(&request, &hosts).map_err(permanent)? };
    Ok(DevicePlan { layout, contended, claims: Vec::new() })
}
