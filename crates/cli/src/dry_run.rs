//! Shows a layout, as a table or as JSON, or the manifests of a job on Kubernetes.

use std::collections::BTreeSet;

use podrun_console::{self as console, Error};
use podrun_launcher::{DryRun, Limits, Resources};
use podrun_layout::{HostPlan, Placement, ranges};
use serde_json::{Value, json};

use crate::stdout::{print, table};

pub fn show(plan: &DryRun, as_json: bool) -> Result<(), Error> {
    let text = if as_json { format!("{:#}", to_json(plan)) } else { to_table(plan) };
    print(&text)?;
    plan.warnings.iter().for_each(console::warn);
    Ok(())
}

pub fn show_manifests(resources: &Resources, limits: &Limits, as_json: bool) -> Result<(), Error> {
    print(&podrun_kubernetes::manifests(resources, limits, as_json)?)
}

fn to_table(DryRun { layout, knows_devices, .. }: &DryRun) -> String {
    let row = |(host, placement): (&HostPlan, &Placement)| {
        let numbers = placement.devices.start.0..placement.devices.end.0;
        let own: BTreeSet<_> =
            numbers.clone().filter_map(|one| one.checked_rem(host.gpus.len())).collect();
        let gpus: Vec<_> = own.iter().map(|&place| &*host.gpus[place]).collect();
        let devices = match &gpus[..] {
            [] => format!("cpu:{}", ranges::format(numbers)),
            _ => format!("cuda:{} (GPU {})", ranges::format(own.iter().copied()), gpus.join(",")),
        };
        [
            host.name.clone(),
            placement.instance.to_string(),
            ranges::format(layout.shape.replicas_of(placement.instance)),
            devices,
            ranges::format(placement.cores.iter().copied()),
            ranges::format(placement.numa_nodes.iter().copied()),
            placement.threads.to_string(),
        ]
    };
    let slots =
        layout.hosts.iter().flat_map(|host| host.instances.iter().map(move |one| (host, one)));
    let header = ["host", "instance", "replicas", "devices", "cores", "NUMA nodes", "threads"];
    if *knows_devices {
        return table(header, slots.map(row));
    }
    let known = |[host, instance, replicas, ..]: [String; 7]| [host, instance, replicas];
    table([header[0], header[1], header[2]], slots.map(row).map(known))
}

/// The JSON is built by hand, so that the planner's types can change while this format stays.
fn to_json(DryRun { layout, knows_devices, .. }: &DryRun) -> Value {
    let instance = |host: &HostPlan, placement: &Placement| {
        json!({
            "instance": placement.instance,
            "replicas": layout.shape.replicas_of(placement.instance).collect::<Vec<_>>(),
            "devices": knows_devices.then(|| host.device_names(placement)),
            "cores": knows_devices.then_some(&placement.cores),
            "numa_nodes": knows_devices.then_some(&placement.numa_nodes),
            "threads": knows_devices.then_some(placement.threads),
        })
    };
    let host = |host: &HostPlan| {
        json!({
            "name": host.name,
            "gpus": knows_devices.then_some(&host.gpus),
            "usable_cores": knows_devices.then_some(host.usable_cores),
            "instances": host.instances.iter().map(|one| instance(host, one)).collect::<Vec<_>>(),
        })
    };
    json!({
        "version": 1,
        "num_instances": layout.shape.num_instances,
        "num_replicas": layout.shape.num_replicas,
        "devices_per_replica": layout.shape.devices_per_replica,
        "threads_per_replica": layout.shape.threads(),
        "hosts": layout.hosts.iter().map(host).collect::<Vec<_>>(),
    })
}
