//! From a request to agents that are ready to start.
//!
//! [`prepare`] starts the agents and asks what their hosts have (`session`), plans and claims devices
//! (`placement`, `claims`), finds the addresses at which the hosts reach each other (`routes`), and
//! compares the hosts (`differences`).

pub(crate) mod claims;
pub(crate) mod differences;
pub(crate) mod faulty;
pub(crate) mod footprint;
mod gather;
mod placement;
pub(crate) mod routes;
pub(crate) mod session;

use std::collections::BTreeMap;

use podrun_console::Error;
use podrun_layout::text::counted;
use podrun_layout::{Gpu, Layout};
use podrun_log::debug;
use podrun_net::{Interface, Key};
use podrun_protocol::{FrameworkEndpoint, HostInfo};
use podrun_rendezvous::{Network, NetworkHost};

use self::claims::plan_and_claim;
use self::footprint::{Footprint, extent};
use self::gather::Answers;
use self::placement::DevicePlan;
use self::session::Setup;
use crate::agents::Agents;
use crate::host_names;
use crate::inbox::cannot_start;
use crate::spec::Resources;

pub(crate) struct Prepared {
    pub agents: Agents,
    pub layout: Layout,
    pub footprint: Footprint,
    /// For each host of the layout, its id and its endpoint.
    pub hosts: Vec<(usize, FrameworkEndpoint)>,
    /// For each host of the layout, all its GPUs.
    pub gpus: Vec<Vec<Gpu>>,
    pub network: Option<Network>,
    /// Hosts that were left out, what the user should know of the plan, and how the hosts differ.
    pub warnings: Vec<String>,
    /// Those of the warnings which mean that other hosts may give other bits.
    pub not_repeatable: Vec<String>,
}

/// Unless it `claims` the devices, as for a dry run, it only looks at what is free.
pub(crate) fn prepare(
    setup: &Setup<'_>,
    resources: &Resources,
    claims: bool,
) -> Result<Prepared, Error> {
    resources.request.check().map_err(Error::usage)?;
    let (hosts, key) = (setup.hosts, Key::random().map_err(cannot_start)?);
    let tolerated = setup.min_hosts.map_or(0, |least| hosts.list.len() - least);
    let (mut agents, Answers { given: mut infos, failed }) = setup.connect(key, tolerated)?;
    let mut left_out: Vec<_> = failed.into_iter().map(|(_, error)| error.cause).collect();
    let is_shunned = |host: usize| setup.shunned.get(host) == Some(&true);
    if infos.iter().filter(|(host, _)| !is_shunned(*host)).count() + tolerated >= hosts.list.len() {
        infos
            .extract_if(.., |(host, _)| is_shunned(*host))
            .for_each(|(host, _)| agents.close(host));
    }
    for (_, HostInfo { machine, held, .. }) in &mut infos {
        setup
            .own_claims
            .iter()
            .filter(|own| own.0 == *machine)
            .for_each(|own| held.leave_out(&own.1));
    }
    let mut missing: Vec<_> = agents.all.iter().map(|agent| agent.is_closed).collect();
    let mut warnings = Vec::new();
    let (DevicePlan { layout, contended, claims }, interfaces, round_trip) = loop {
        let plan =
            plan_and_claim(setup, resources, claims, &mut agents, &mut infos, &mut warnings)?;
        warnings.extend(close_idle(&plan.layout, &mut agents, &mut infos));
        if infos.len() == 1 {
            break (plan, vec![vec![Interface::loopback()]], None);
        }
        let routes = setup.probe(&mut agents, &infos, 0)?.0;
        let error = match routes.choose(&agents, &infos, &mut warnings) {
            Ok(interfaces) => break (plan, interfaces, routes.round_trip),
            Err(error) if setup.min_hosts.is_some_and(|least| infos.len() > least) => error,
            Err(error) => return Err(error),
        };
        let worst = routes.worst_host();
        left_out.push(format!("{}, since {}", agents.name(worst), error.cause));
        agents.abort(worst);
        missing[worst] = true;
        infos.retain(|&(host, _)| host != worst);
    };
    warnings
        .extend(left_out.iter().map(|cause| format!("the job goes on without a host: {cause}")));
    warnings.extend(host_warnings(&layout, &contended, &infos));
    let not_repeatable = differences::compare(setup, &agents, &layout, &infos, &mut warnings)?;
    warnings.extend(not_repeatable.clone());

    let master = (interfaces[0][0].address, infos[0].1.framework_port).into();
    let (mut endpoints, mut members) = (Vec::new(), Vec::new());
    for ((plan, &(id, ref info)), own) in layout.hosts.iter().zip(&infos).zip(interfaces) {
        let (name, instances) = (plan.name.clone(), plan.instance_numbers());
        let addresses = own.iter().map(|one| (one.address, info.port).into()).collect();
        debug!("{name} gets instances {instances:?} and GPUs {:?}, on {}", plan.gpus, own[0].name);
        members.push(NetworkHost { name, instances, id, addresses });
        let (interface, ports) = (own[0].name.clone(), hosts.settings.ports);
        endpoints.push((id, FrameworkEndpoint { job_id: key.label(), master, interface, ports }));
    }
    let (transport, timeout) = (hosts.transport(infos.len(), key), setup.host_timeout);
    let round_trip = round_trip.unwrap_or_default();
    let network =
        transport.map(|transport| Network { hosts: members, transport, timeout, round_trip });
    let gpus = infos.into_iter().map(|(_, info)| info.inventory.gpus).collect();
    let footprint = Footprint { extent: extent(&layout), missing, claims };
    Ok(Prepared {
        agents,
        layout,
        footprint,
        hosts: endpoints,
        gpus,
        network,
        warnings,
        not_repeatable,
    })
}

/// Closes the agents that `layout` has no use for. Returns a warning, if there are any.
fn close_idle(
    layout: &Layout,
    agents: &mut Agents,
    infos: &mut Vec<(usize, HostInfo)>,
) -> Option<String> {
    let mut planned = layout.hosts.iter().peekable();
    let is_idle = |(host, _): &mut (usize, HostInfo)| {
        planned.next_if(|plan| plan.name == agents.name(*host)).is_none()
    };
    let idle: Vec<_> = infos.extract_if(.., is_idle).map(|(host, _)| host).collect();
    idle.iter().for_each(|&host| agents.close(host));
    let names: Vec<_> = idle.iter().map(|&host| agents.name(host)).collect();
    (!names.is_empty()).then(|| format!("there is no instance for {}", host_names::named(&names)))
}

/// Returns one line for each warning, however many hosts it is true of.
fn host_warnings(
    layout: &Layout,
    contended: &BTreeMap<String, usize>,
    infos: &[(usize, HostInfo)],
) -> Vec<String> {
    let of_hosts = layout.hosts.iter().zip(infos).flat_map(|(host, (_, info))| {
        let (wanted, usable) = (counted(host.wanted_cores, "core"), host.usable_cores);
        let shortage = match contended.get(&host.name) {
            Some(free) => Some(format!("other jobs and partitions leave {free} of {usable}")),
            None => host.is_crowded().then(|| format!("may use {usable}")),
        };
        let crowded =
            shortage.map(|why| format!("the job asks for {wanted} and {why}, so cores are shared"));
        let all = crowded.into_iter().chain(info.gpu_warning.clone()).chain(info.warnings.clone());
        all.map(|warning| (warning, &*host.name))
    });
    let with_names = |(warning, names): (String, Vec<&str>)| match layout.hosts.len() {
        1 => warning,
        _ => format!("on {}: {warning}", host_names::named(&names)),
    };
    host_names::grouped(of_hosts).into_iter().map(with_names).collect()
}
