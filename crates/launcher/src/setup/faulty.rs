//! The devices that `--audit` has found faulty, and a job's request without them. Pure.

use std::fmt;

use podrun_layout::{Gpu, InstanceCount, Inventory, PlanError, Request, plan, ranges};
use serde::{Deserialize, Serialize};

use super::placement::{DeviceUsage, Shortage};

/// What computed a wrong result.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FaultyDevice {
    /// The name by which the user has listed its host.
    pub(crate) host: String,
    pub(crate) gpus: Vec<Gpu>,
    /// The ids of the instance's cores, if it computed on no GPU.
    pub(crate) cores: Vec<usize>,
}

impl fmt::Display for FaultyDevice {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |gpu: &Gpu| match gpu.cuda_name == gpu.uuid {
            true => gpu.uuid.clone(),
            false => format!("GPU {} ({})", gpu.cuda_name, gpu.uuid),
        };
        let device = match self.gpus.is_empty() {
            true => ranges::named("core", &self.cores),
            false => Vec::from_iter(self.gpus.iter().map(name)).join(" or "),
        };
        write!(formatter, "{device} of host {}", self.host)
    }
}

/// Takes the `faulty` devices from `hosts`, and drops the hosts that are of no use without them.
/// Returns the most of `request` that fits the GPUs that are left.
pub(super) fn leave_out(
    faulty: &[FaultyDevice],
    hosts: &mut Vec<DeviceUsage<'_>>,
    request: Request,
    min_hosts: usize,
) -> Result<Request, Shortage> {
    if faulty.is_empty() {
        return Ok(request);
    }
    hosts.retain_mut(|host| remove(faulty, &mut host.inventory, &request));
    if hosts.len() < min_hosts {
        let all = Vec::from_iter(faulty.iter().map(FaultyDevice::to_string)).join(", and ");
        return Err(Shortage::Permanent(match hosts.len() {
            0 => format!("no device is left without the faulty {all}; run on another host"),
            _ => format!("fewer hosts than --min-hosts are left without the faulty {all}"),
        }));
    }
    let mut inventories: Vec<_> = hosts.iter().map(|host| host.inventory.clone()).collect();
    let request = fitted(request, &mut inventories);
    hosts.iter_mut().zip(inventories).for_each(|(host, inventory)| host.inventory = inventory);
    Ok(request)
}

/// Returns whether `host` can still run a replica.
fn remove(faulty: &[FaultyDevice], host: &mut Inventory, request: &Request) -> bool {
    let num_gpus = host.gpus.len();
    for device in faulty.iter().filter(|device| device.host == host.name) {
        host.gpus.retain(|gpu| device.gpus.iter().all(|bad| bad.uuid != gpu.uuid));
        // A core's hyper-threads share its arithmetic.
        let bad = host.cores.iter().filter(|core| device.cores.contains(&core.id));
        let bad: Vec<_> = bad.map(|core| core.physical).collect();
        host.cores.retain(|core| !bad.contains(&core.physical));
    }
    host.usable_cores = host.usable_cores.min(host.cores.len());
    let least = if request.shares_gpus { 1 } else { request.devices_per_replica };
    !host.cores.is_empty() && host.gpus.len() >= least.min(num_gpus)
}

/// Shares the instances out by the hosts' GPUs, and drops replicas until each has its own.
fn fitted(mut request: Request, hosts: &mut [Inventory]) -> Request {
    let lacks_gpus = |request: &Request, hosts: &[Inventory]| {
        matches!(plan(request, hosts), Err(PlanError::TooFewGpus { .. }))
    };
    if !lacks_gpus(&request, hosts) {
        return request;
    }
    let mut num_slots = 0;
    for host in hosts.iter_mut() {
        let room = (host.gpus.len() / request.devices_per_replica).max(1);
        let slots = host.slots.wanted.or(host.slots.most).map_or(room, |given| given.min(room));
        (host.slots.wanted, num_slots) = (Some(slots), num_slots + slots);
    }
    let instances = match request.instances {
        InstanceCount::Exactly(count) => count,
        InstanceCount::PerSlot(least) => least.max(num_slots),
        InstanceCount::Auto => request.replicas.unwrap_or(num_slots),
    };
    for replicas in (1..=request.replicas.unwrap_or(instances)).rev() {
        request.instances = InstanceCount::Exactly(instances.min(replicas));
        request.replicas = Some(replicas);
        if !lacks_gpus(&request, hosts) {
            break;
        }
    }
    request
}

#[cfg(test)]
mod tests {
    use podrun_devices::claims::CurrentClaims;
    use podrun_layout::Core;

    use super::*;

    fn gpu(host: &str, number: usize) -> Gpu {
        let (cuda_name, uuid) = (number.to_string(), format!("GPU-{host}{number}"));
        Gpu { cuda_name, uuid, model: String::new(), nearby_cores: Vec::new() }
    }

    /// Plans on hosts a and b, of which a has the fault. Each has two cores with two threads each.
    /// Returns each host's instances and devices.
    fn planned(request: Request, num_gpus: usize, fault: &[usize], min_hosts: usize) -> String {
        let held = CurrentClaims::default();
        let usage = |name: &'static str| {
            let inventory = Inventory {
                name: name.into(),
                cores: (0..4).map(|id| Core { node: 0, physical: id % 2, id }).collect(),
                usable_cores: 4,
                gpus: (0..num_gpus).map(|number| gpu(name, number)).collect(),
                slots: Default::default(),
            };
            DeviceUsage { inventory, machine: name, held: &held, partition: None }
        };
        let (gpus, cores) = match num_gpus {
            0 => (Vec::new(), fault.to_vec()),
            _ => (fault.iter().map(|&number| gpu("a", number)).collect(), Vec::new()),
        };
        let faulty = [FaultyDevice { host: "a".into(), gpus, cores }];
        let mut hosts = vec![usage("a"), usage("b")];
        let request = match leave_out(&faulty, &mut hosts, request, min_hosts) {
            Ok(request) => request,
            Err(Shortage::Permanent(why) | Shortage::Busy(why)) => return why,
        };
        let hosts: Vec<_> = hosts.into_iter().map(|host| host.inventory).collect();
        let each = plan(&request, &hosts).unwrap().hosts.into_iter().map(|host| {
            let cores = host.instances.iter().flat_map(|one| one.cores.clone());
            let devices = if num_gpus == 0 { ranges::format(cores) } else { host.gpus.join(",") };
            format!("{}: {} on {devices}", host.name, host.instances.len())
        });
        Vec::from_iter(each).join("; ")
    }

    #[test]
    fn a_job_loses_only_what_is_faulty() {
        let exactly = |count| Request::new(InstanceCount::Exactly(count));
        assert_eq!(planned(exactly(4), 4, &[1], 1), "a: 2 on 0,2; b: 2 on 0,1");
        assert_eq!(planned(exactly(8), 4, &[1], 1), "a: 3 on 0,2,3; b: 4 on 0,1,2,3");
        let auto = Request::new(InstanceCount::Auto);
        assert_eq!(planned(auto, 4, &[0], 1), "a: 3 on 1,2,3; b: 4 on 0,1,2,3");
        let threads = Request { replicas: Some(8), ..exactly(2) };
        assert_eq!(planned(threads, 4, &[1], 1), "a: 1 on 0,2,3; b: 1 on 0,1,2");
        let pipelines = Request { devices_per_replica: 2, ..exactly(2) };
        assert_eq!(planned(pipelines, 2, &[1], 1), "b: 1 on 0,1");
        assert_eq!(planned(exactly(2), 0, &[0], 1), "a: 1 on 1,3; b: 1 on 0-3");
        assert_eq!(planned(exactly(1), 0, &[0, 1], 1), "b: 1 on 0-3");
    }

    #[test]
    fn too_few_hosts_are_an_error() {
        assert_eq!(
            planned(Request::new(InstanceCount::Auto), 1, &[0], 2),
            "fewer hosts than --min-hosts are left without the faulty GPU 0 (GPU-a0) of host a"
        );
    }
}
