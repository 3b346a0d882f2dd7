//! Plans a job, and has its agents claim the devices. If another job was quicker, it plans again.

use std::time::{Duration, Instant};

use podrun_console::{self as console, Error};
use podrun_devices::claims::ClaimRequest;
use podrun_devices::reservation::Reservation;
use podrun_layout::Inventory;
use podrun_layout::text::counted;
use podrun_log::debug;
use podrun_protocol::{AgentCommand, HostInfo};

use super::placement::{DevicePlan, DeviceUsage, Shortage};
use super::session::Setup;
use super::{faulty, placement};
use crate::agents::Agents;
use crate::hosts::Hosts;
use crate::inbox::cannot_start;
use crate::spec::{DeviceAccess, Resources};

const WAITING_PERIOD: Duration = Duration::from_millis(200);
/// Jobs that collide each pause for a random time up to this, so that one gets ahead.
const MAX_BACKOFF_MILLIS: u64 = 30;
/// After so many collisions, a GPU is held in a way that we cannot see.
const MAX_COLLISIONS: usize = 100;
/// A waiting job reads the partitions this often, which may take a login.
const READING_PERIOD: Duration = Duration::from_secs(2);

/// Unless it `claims` the devices, it only plans.
pub(super) fn plan_and_claim(
    setup: &Setup<'_>,
    resources @ Resources { access, .. }: &Resources,
    claims: bool,
    agents: &mut Agents,
    infos: &mut [(usize, HostInfo)],
    warnings: &mut Vec<String>,
) -> Result<DevicePlan, Error> {
    let (start, mut collisions, mut has_told) = (Instant::now(), 0, false);
    // A job's own partition has just been read, and no other had its GPUs then.
    let mut others = match access.partition {
        Some(_) => Vec::new(),
        None => reservations(access, infos, warnings)?,
    };
    let (mut last_reading, mut has_waited_since) = (start, false);
    loop {
        let pause = match plan(resources, infos, &others) {
            Ok((plan, _)) if !claims => return Ok(plan),
            Ok(_) if has_waited_since => {
                (others, has_waited_since) = (reservations(access, infos, warnings)?, false);
                continue;
            }
            Ok((plan, wanted)) => {
                let reset = access.partition.as_ref().filter(|_| access.resets).map(|it| &it.id);
                let command = |nth: usize| AgentCommand::Claim(wanted[nth].clone(), reset.cloned());
                if let Some(killed) = setup.claim(agents, infos, command)? {
                    let warning =
                        format!("ended {} that dead jobs had left", counted(killed, "process"));
                    warnings.extend((killed > 0).then_some(warning));
                    return Ok(plan);
                }
                debug!("another job has claimed the devices first");
                collisions += 1;
                let chance = podrun_net::random_id().map_err(cannot_start)?;
                Duration::from_millis(chance % MAX_BACKOFF_MILLIS)
            }
            Err(Shortage::Busy(why)) if claims && start.elapsed() < access.max_wait => {
                if !std::mem::replace(&mut has_told, true) {
                    console::print(&format!("podrun: waiting, since {why}\n"));
                }
                (collisions, has_waited_since) = (0, true);
                WAITING_PERIOD
            }
            Err(Shortage::Busy(why)) => return Err(busy(&why, access, &others)),
            Err(Shortage::Permanent(why)) => return Err(Error::usage(why)),
        };
        if collisions > MAX_COLLISIONS {
            return Err(busy("another program holds the lock of a GPU or partition", access, &[]));
        }
        // We release our claims, since two jobs that each hold a part would wait for each other.
        setup.claim(agents, infos, |_| AgentCommand::Unclaim)?;
        setup.gather(0).pause(agents, pause)?;
        setup.claim(agents, infos, |_| AgentCommand::Unclaim)?;
        if last_reading.elapsed() > READING_PERIOD {
            (others, last_reading) = (reservations(access, infos, warnings)?, Instant::now());
        }
    }
}

/// Also returns what to claim on each host.
fn plan(
    Resources { request, hosts: Hosts { list, settings, .. }, uses_gpus, access }: &Resources,
    infos: &[(usize, HostInfo)],
    others: &[Reservation],
) -> Result<(DevicePlan, Vec<ClaimRequest>), Shortage> {
    let mut all = Vec::new();
    for (host, HostInfo { inventory, held, .. }) in infos {
        let (listed, machine) = (&list[*host], &*inventory.name);
        let inventory =
            Inventory { name: listed.name.clone(), slots: listed.slots, ..inventory.clone() };
        let mut devices = DeviceUsage { inventory, machine, held, partition: None };
        if let Some(Reservation { name, id, hosts }) = &access.partition {
            if let Some(holder) = held.holder(id) {
                let why =
                    format!("{holder} has a job on partition {name}, on host {}", listed.name);
                return Err(Shortage::Busy(why));
            }
            if *uses_gpus || hosts[*host].gpus.is_empty() {
                devices.restrict_to(name, &hosts[*host])?;
            }
        }
        all.push(devices);
    }
    let mut sound = all.clone();
    let request =
        faulty::leave_out(&access.faulty, &mut sound, *request, settings.min_hosts.unwrap_or(1))?;
    let mut plan = placement::place(request, (sound.len(), list.len()), &sound, others)?;
    let wanted = |devices: &DeviceUsage<'_>| {
        let mut wanted = devices.wanted(&plan.layout);
        wanted.exclusive.splice(..0, access.partition.iter().map(|one| one.id.clone()));
        wanted
    };
    let wanted: Vec<_> = all.iter().map(wanted).collect();
    plan.claims = infos.iter().map(|(_, info)| info.machine.clone()).zip(wanted.clone()).collect();
    Ok((plan, wanted))
}

/// Returns the partitions to keep off. Cores can be shared, so a job on cores goes on even if the
/// store cannot be read.
fn reservations(
    access: &DeviceAccess,
    infos: &[(usize, HostInfo)],
    warnings: &mut Vec<String>,
) -> Result<Vec<Reservation>, Error> {
    let mut all = match access.read_partitions.as_ref().map_or(Ok(Vec::new()), |read| read()) {
        Err(failure) if infos.iter().all(|(_, info)| info.inventory.gpus.is_empty()) => {
            warnings.push(failure.cause);
            Vec::new()
        }
        read => read?,
    };
    let Some(own) = &access.partition else { return Ok(all) };
    // If ours is gone, it was made for the job before ours. Its GPUs serve until another has them.
    if all.extract_if(.., |one| one.id == own.id).any(|now| !now.covers(own)) {
        let why =
            format!("partition {} lost devices while the job waited; start it again", own.name);
        return Err(Error::new(why));
    }
    all.iter_mut().flat_map(|one| &mut one.hosts).for_each(|host| host.cores.clear());
    Ok(all)
}

fn busy(why: &str, access: &DeviceAccess, others: &[Reservation]) -> Error {
    let has_gpus = others.iter().flat_map(|one| &one.hosts).any(|host| !host.gpus.is_empty());
    let first = if has_gpus && access.partition.is_none() { "name a partition, " } else { "" };
    let fix = match (access.wait_option, access.max_wait.is_zero()) {
        (Some(option), true) => format!("add {option}, or try again later"),
        (Some(option), false) => format!("raise {option}, or try again later"),
        (None, _) => "try again later".into(),
    };
    Error::new(format!("{why}; {first}{fix}"))
}
