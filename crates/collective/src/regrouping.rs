//! The groups that an instance is in after a death. Their members count from 0.

use std::io;

use podrun_layout::Instance;
use podrun_rendezvous::{Address, Seat, Wish};

use crate::error::{Error, Result};
use crate::group::Group;
use crate::shm::Endpoint;

/// Waits until the launcher has formed a new group. Returns `None` if it forms none for this one.
pub fn regroup(present: &Group, wish: Wish) -> Result<Option<(Group, Seat)>> {
    let home = present.channel.endpoint.home.clone();
    let answer = home.client.as_ref().map(|client| client.regroup(home.instance, wish));
    let Some(Ok((client, table, seat))) = answer else { return Ok(None) };
    let Seat { instance, num_instances, .. } = seat;
    let endpoint = Endpoint::open((Some(client), table), instance, num_instances, Some(home));
    Ok(Some((Group::of_all(endpoint.map_err(failed)?, num_instances)?, seat)))
}

/// Joins the job at `address` in the place of `instance`, which has died. Until it regroups, this
/// is a group of one.
pub fn join_as_replacement(address: &Address, instance: Instance) -> Result<Group> {
    Group::of_all(Endpoint::of_replacement(address, instance).map_err(failed)?, 1)
}

/// Fails the calls in which others wait for this instance, now or later.
pub fn leave(group: &Group) {
    let (endpoint, message) = (&group.channel.endpoint, "it has left for a new group".into());
    endpoint.fail(Error::PeerLost { instance: endpoint.instance, message });
}

fn failed(error: io::Error) -> Error {
    Error::Setup(format!("cannot join the other instances: {error}"))
}
