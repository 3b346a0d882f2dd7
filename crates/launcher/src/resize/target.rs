//! The layout that a resize aims at.

use podrun_console::Error;
use podrun_devices::reservation::Reservation;
use podrun_layout::hosts::{ListedHost, Slots};
use podrun_layout::{InstanceCount, Request, Shape};
use serde::{Deserialize, Serialize};

use super::socket::ResizeRequest;
use crate::hosts::Hosts;
use crate::setup::footprint::Footprint;
use crate::spec::Resources;

/// The part of a job's [`Resources`] that a resize changes.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Target {
    pub request: Request,
    pub hosts: Hosts,
    pub partition: Option<Reservation>,
    /// For each listed host, whether the job may do without it.
    pub may_lack: Vec<bool>,
    /// The instances that the user has asked for. A start without some hosts might take fewer.
    instances: Option<usize>,
}

impl Target {
    pub fn of(Resources { request, hosts, access, .. }: &Resources, may_lack: &[bool]) -> Self {
        let (hosts, partition) = (hosts.clone(), access.partition.clone());
        Self { request: *request, hosts, partition, may_lack: may_lack.into(), instances: None }
    }

    /// Applies `wanted`. `first` is what the job's command asked for, and `shape` what that means.
    pub fn with(
        mut self,
        wanted: ResizeRequest,
        (first, shape): &(Self, Shape),
    ) -> Result<Self, Error> {
        if let Some(mut list) = wanted.hosts {
            self.partition = first.part_of_partition(&mut list)?;
            if let Some(least) = self.hosts.settings.min_hosts.filter(|&least| list.len() < least) {
                let why = format!("it was started with --min-hosts {least}; name that many hosts");
                return Err(Error::usage(why));
            }
            self.may_lack = vec![false; list.len()];
            self.hosts = self.hosts.with_list(list)?;
        }
        self.request.instances = wanted.instances.unwrap_or(self.request.instances);
        if let Some(InstanceCount::Exactly(count)) = wanted.instances {
            // An instance keeps its number of replicas, and so of devices.
            let replicas = count.saturating_mul(shape.num_replicas) / shape.num_instances;
            self.request.replicas = first.request.replicas.map(|_| replicas);
            self.instances = Some(count);
        }
        self.request.check().map_err(Error::usage).map(|()| self)
    }

    /// Returns the partition's devices on `list`, whose hosts get its slots unless they have some.
    fn part_of_partition(&self, list: &mut [ListedHost]) -> Result<Option<Reservation>, Error> {
        let Some(whole) = &self.partition else { return Ok(None) };
        let mut hosts = Vec::new();
        for ListedHost { name, slots } in list {
            let mut own = self.hosts.list.iter().zip(&whole.hosts);
            let (listed, devices) = own.find(|(one, _)| one.name == *name).ok_or_else(|| {
                let partition = &whole.name;
                Error::usage(format!(
                    "host {name} was not in partition {partition} when the job started; name its \
                     hosts as `podrun partition show {partition}` does"
                ))
            })?;
            *slots = Slots { wanted: slots.wanted.or(listed.slots.wanted), ..*slots };
            hosts.push(devices.clone());
        }
        Ok(Some(Reservation { hosts, ..whole.clone() }))
    }

    /// Returns the fewest hosts that will do, unless all are needed.
    pub fn min_hosts(&self) -> Option<usize> {
        let needed = self.may_lack.iter().filter(|&&may_lack| !may_lack).count();
        (needed < self.may_lack.len()).then_some(needed)
    }

    /// Fails if a start has had to make do with less.
    pub fn accept(&self, Footprint { extent, missing, .. }: &Footprint) -> Result<(), Error> {
        let is_needed = |&host: &usize| missing[host] && !self.may_lack[host];
        if let Some(host) = (0..missing.len()).find(is_needed) {
            let name = &self.hosts.list[host].name;
            return Err(Error::new(format!(
                "host {name} does not answer, or cannot reach the others; see `podrun doctor`"
            )));
        }
        match self.instances.filter(|&count| count != extent.layout.instances) {
            Some(count) => Err(Error::new(format!(
                "the devices that are left cannot hold {count} instances; ask for fewer"
            ))),
            None => Ok(()),
        }
    }

    pub fn install(self, resources: &mut Resources) {
        (resources.request, resources.hosts) = (self.request, self.hosts);
        resources.access.partition = self.partition;
    }
}
