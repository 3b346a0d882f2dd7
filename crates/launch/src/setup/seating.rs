//! Plans a job on the devices that partitions and other jobs leave to it. Pure.

use std::collections::BTreeMap;
use std::time::Duration;

use podrun_devices::claims::{Held, Wanted};
use podrun_layout::text::counted;
use podrun_layout::{Core, Gpu, Inventory, Layout, PlanError, Request, plan};

use crate::{Outcome, wording};

/// A partition's devices.
#[derive(Clone)]
pub struct Reservation {
    /// The partition's.
    pub name: String,
    /// No other partition has it, in any store.
    pub id: String,
    /// In the order of a job's instances.
    pub hosts: Vec<ReservedHost>,
}

/// A partition's devices on one host.
#[derive(Clone)]
pub struct ReservedHost {
    /// What the host calls itself.
    pub machine: String,
    /// By UUID.
    pub gpus: Vec<String>,
    /// Empty if it has GPUs.
    pub cores: Vec<usize>,
}

type Reservations = dyn Fn() -> Result<Vec<Reservation>, Outcome>;

/// Which devices a job may take, and what it does if they are busy.
#[derive(Default)]
pub struct Access {
    /// The partition that it runs on. The job's hosts are those of the partition.
    pub partition: Option<Reservation>,
    /// Whether to end what dead jobs have left on that first.
    pub resets: bool,
    /// Reads the partitions as they are now. The job keeps off all but its own.
    pub reader: Option<Box<Reservations>>,
    /// How long it waits for busy devices.
    pub patience: Duration,
    /// The option that sets that.
    pub patience_option: Option<&'static str>,
}

/// What a host has, and what of it is taken.
pub(super) struct Stock<'a> {
    /// Under its listed name.
    pub inventory: Inventory,
    /// What it calls itself.
    pub machine: &'a str,
    pub held: &'a Held,
    /// The one that it has been kept to.
    pub partition: Option<&'a str>,
}

pub(super) struct Seating {
    pub layout: Layout,
    /// The hosts on which the job shares cores with others, and how many are free there.
    pub contended: BTreeMap<String, usize>,
}

pub(super) enum Obstacle {
    Lasting(String),
    /// It may pass.
    Busy(String),
}

impl Reservation {
    /// Whether it still has all the devices that it had `before`.
    pub(super) fn covers(&self, before: &Self) -> bool {
        before.hosts.iter().all(|old| {
            self.hosts.iter().filter(|new| new.machine == old.machine).any(|new| {
                old.gpus.iter().all(|gpu| new.gpus.contains(gpu))
                    && old.cores.iter().all(|core| new.cores.contains(core))
            })
        })
    }
}

impl<'a> Stock<'a> {
    /// Leaves it only the devices that `partition` has here.
    pub fn keep_to(&mut self, partition: &'a str, own: &ReservedHost) -> Result<(), Obstacle> {
        self.partition = Some(partition);
        let Inventory { name, gpus, cores, usable_cores, .. } = &mut self.inventory;
        if let Some(absent) = own.gpus.iter().find(|&uuid| gpus.iter().all(|one| one.uuid != *uuid))
        {
            return Err(Obstacle::Lasting(format!(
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

    /// Who has `gpu`.
    fn owner(&self, gpu: &Gpu, others: &[Reservation]) -> Option<String> {
        let has = |one: &&Reservation| one.hosts.iter().any(|host| host.gpus.contains(&gpu.uuid));
        let partition = others.iter().find(has).map(|one| format!("partition {}", one.name));
        partition.or_else(|| self.held.holder(&gpu.uuid).map(String::from))
    }

    fn free_gpus(&self, others: &[Reservation]) -> Vec<Gpu> {
        self.inventory
            .gpus
            .iter()
            .filter(|gpu| self.owner(gpu, others).is_none())
            .cloned()
            .collect()
    }

    fn free_cores(&self, others: &[Reservation]) -> Vec<Core> {
        let here =
            others.iter().flat_map(|one| &one.hosts).filter(|one| one.machine == self.machine);
        let mut taken = self.held.cores.clone();
        taken.extend(here.flat_map(|host| &host.cores));
        self.inventory.cores.iter().filter(|core| !taken.contains(&core.id)).copied().collect()
    }

    fn shortage(&self, needed: usize, others: &[Reservation]) -> Obstacle {
        let gpus = &self.inventory.gpus;
        let owned = gpus.iter().filter_map(|gpu| Some((self.owner(gpu, others)?, &*gpu.cuda_name)));
        let owners = wording::grouped(owned).into_iter();
        let owners: Vec<_> =
            owners.map(|(owner, gpus)| format!("{owner} has GPU {}", gpus.join(","))).collect();
        Obstacle::Busy(format!(
            "the job needs {needed} of the {} on host {}, but {}",
            counted(gpus.len(), "GPU"),
            self.inventory.name,
            owners.join(", and ")
        ))
    }

    /// What to claim here for `layout`.
    pub fn wanted(&self, layout: &Layout) -> Wanted {
        let Some(host) = layout.hosts.iter().find(|host| host.name == self.inventory.name) else {
            return Wanted::default();
        };
        let gpus = self.inventory.gpus.iter().filter(|gpu| host.gpus.contains(&gpu.cuda_name));
        let exclusive = gpus.map(|gpu| gpu.uuid.clone()).collect();
        Wanted { exclusive, cores: host.claimed_cores.clone() }
    }
}

/// `share` is the number of hosts that are left, and that of all.
pub(super) fn seat(
    request: Request,
    share: (usize, usize),
    stocks: &[Stock<'_>],
    others: &[Reservation],
) -> Result<Seating, Obstacle> {
    let partition = stocks.iter().find_map(|stock| stock.partition);
    let lasting = |error: PlanError| {
        Obstacle::Lasting(match (error, partition) {
            (PlanError::TooFewGpus { host, needed, .. }, Some(name)) => format!(
                "the job needs {needed} GPUs on host {host}, and partition {name} has fewer there; \
                 ask for fewer, add --share-gpus, or resize the partition"
            ),
            (error, _) => error.to_string(),
        })
    };
    let mut hosts: Vec<_> = stocks.iter().map(|stock| stock.inventory.clone()).collect();
    let request = match plan(&request, &hosts) {
        // Cores can be shared, but the hosts that are left may have too little of the rest.
        Err(
            PlanError::TooFewGpus { .. }
            | PlanError::TooFewSlots { .. }
            | PlanError::HostLimit { .. },
        ) if share.0 < share.1 => request.scaled(share.0, share.1),
        _ => request,
    };
    plan(&request, &hosts).map_err(lasting)?;

    let places: BTreeMap<_, _> = stocks.iter().map(|one| &*one.inventory.name).zip(0..).collect();
    let free: Vec<_> =
        stocks.iter().map(|one| (one.free_gpus(others), one.free_cores(others))).collect();
    for (host, (gpus, cores)) in hosts.iter_mut().zip(&free) {
        // Without any, it would be planned as a host of another kind.
        if !gpus.is_empty() {
            host.gpus.clone_from(gpus);
        }
        if !cores.is_empty() {
            (host.usable_cores, host.cores) = (host.usable_cores.min(cores.len()), cores.clone());
        }
    }
    let on_free = plan(&request, &hosts).map_err(|error| match error {
        PlanError::TooFewGpus { host, needed, .. } => {
            stocks[places[&*host]].shortage(needed, others)
        }
        other => lasting(other),
    })?;
    let mut contended = BTreeMap::new();
    for planned in &on_free.hosts {
        let place: usize = places[&*planned.name];
        let (stock, (gpus, cores)) = (&stocks[place], &free[place]);
        if gpus.len() < planned.gpus.len() {
            return Err(stock.shortage(planned.gpus.len(), others));
        }
        if cores.len() < planned.wanted_cores.min(stock.inventory.cores.len()) {
            hosts[place] = Inventory { gpus: gpus.clone(), ..stock.inventory.clone() };
            contended.insert(planned.name.clone(), cores.len());
        }
    }
    let layout =
        if contended.is_empty() { on_free } else { plan(&request, &hosts).map_err(lasting)? };
    Ok(Seating { layout, contended })
}
