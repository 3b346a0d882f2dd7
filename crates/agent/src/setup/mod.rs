//! What an agent does before it has instances: describes its host, claims devices, probes peers.

pub(crate) mod host_info;
pub(crate) mod partition_reset;
pub(crate) mod reachability;

use std::io;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;

use podrun_console::Error;
use podrun_devices::claims::{Claims, CurrentClaims};
use podrun_log::debug;
use podrun_net::message;
use podrun_protocol::{AgentCommand, AgentEvent, Assignment, Link};

use self::host_info::JobResources;

/// Answers the launcher until it assigns instances, or this host has to refuse the job.
pub(crate) fn await_assignment(
    commands: &UnixStream,
    link: &Link,
    claims: &mut Claims,
) -> io::Result<Result<(Assignment, JobResources), Error>> {
    let (mut resources, mut listener) = (JobResources::default(), None);
    loop {
        let answer = match (message::receive(commands)?, listener) {
            (AgentCommand::Start(assignment), _) => return Ok(Ok((*assignment, resources))),
            (AgentCommand::StopAlone, _) => return Err(io::ErrorKind::UnexpectedEof.into()),
            (AgentCommand::Describe(query), _) => {
                listener = query.listener;
                match host_info::collect(&query, &mut resources) {
                    Ok(info) => AgentEvent::HostInfo(Box::new(info)),
                    Err(error) => return Ok(Err(error)),
                }
            }
            (AgentCommand::Unclaim, _) => {
                *claims = Claims::default();
                AgentEvent::Claimed(Err(CurrentClaims::read()))
            }
            (AgentCommand::Claim(wanted, partition), _) => {
                debug!("claiming {:?} and cores {:?}", wanted.exclusive, wanted.cores);
                // A new plan may want the same devices, and our old claim would stand in its way.
                *claims = Claims::default();
                // Messages name our parent as the holder, since a signal to it stops the job.
                AgentEvent::Claimed(Claims::take(&wanted, parent_id())?.map(|taken| {
                    *claims = taken;
                    partition.map_or(0, |id| partition_reset::kill_orphans(&id))
                }))
            }
            (AgentCommand::Probe(hosts), Some((key, own))) => {
                AgentEvent::Probed(reachability::probe(&hosts, &key, own))
            }
            (AgentCommand::Measure(host, address), Some((key, _))) => {
                let rate = podrun_rendezvous::measure_bandwidth(address, &key, host);
                AgentEvent::Bandwidth(rate.map_err(|error| error.to_string()))
            }
            _ => AgentEvent::Alive,
        };
        link.send(&answer)?;
    }
}
