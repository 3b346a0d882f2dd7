//! Shows a layout, as a table or as JSON.

use std::collections::BTreeSet;

use podrun_launch::Outcome;
use podrun_layout::{HostPlan, Layout, Placement, ranges};
use serde_json::{Value, json};

use crate::stdout::{print, table};

pub fn show((layout, warnings): &(Layout, Vec<String>), as_json: bool) -> Result<Outcome, Outcome> {
    let text = if as_json { format!("{:#}", to_json(layout)) } else { to_table(layout) };
    print(&text)?;
    let details = warnings.iter().map(|warning| format!("podrun: warning: {warning}"));
    Ok(Outcome { details: details.collect(), ..Outcome::default() })
}

fn to_table(layout: &Layout) -> String {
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
    let seats =
        layout.hosts.iter().flat_map(|host| host.instances.iter().map(move |one| (host, one)));
    let header = ["host", "instance", "replicas", "devices", "cores", "NUMA nodes", "threads"];
    table(header, seats.map(row))
}

/// Written out by hand, so that the planner's types can change while this form stays.
fn to_json(layout: &Layout) -> Value {
    let instance = |host: &HostPlan, placement: &Placement| {
        json!({
            "instance": placement.instance,
            "replicas": layout.shape.replicas_of(placement.instance).collect::<Vec<_>>(),
            "devices": host.device_names(placement),
            "cores": placement.cores,
            "numa_nodes": placement.numa_nodes,
            "threads": placement.threads,
        })
    };
    let host = |host: &HostPlan| {
        json!({
            "name": host.name,
            "gpus": host.gpus,
            "usable_cores": host.usable_cores,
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
