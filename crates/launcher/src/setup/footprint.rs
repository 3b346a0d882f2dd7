//! What an attempt has, or would have, in the terms that outlast it.

use podrun_devices::claims::ClaimRequest;
use podrun_layout::Layout;
use podrun_record::{Extent, RecordedLayout};
use serde::{Deserialize, Serialize};

/// What a job claims, by the id of each machine.
pub(crate) type OwnClaims = Vec<(String, ClaimRequest)>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    pub extent: Extent,
    /// For each listed host, whether the attempt has to do without it. An idle host is not missing.
    pub missing: Vec<bool>,
    pub claims: OwnClaims,
}

pub(crate) fn extent(Layout { shape, hosts }: &Layout) -> Extent {
    let layout = RecordedLayout {
        instances: shape.num_instances,
        replicas: shape.num_replicas,
        devices_per_replica: shape.devices_per_replica,
        threads_per_replica: shape.threads(),
    };
    let hosts = hosts.iter().map(|host| (host.name.clone(), host.instances.len())).collect();
    Extent { layout, hosts }
}
