//! Gives shared memory and the network one face: packets that keep their order, without a wait.

use std::collections::HashMap;

use podrun_layout::Instance;

use crate::error::Result;
use crate::shm::Rings;
use crate::transport::{Disconnect, Lane, NetState, Route};

pub(super) trait Link {
    /// Sends the two `parts` as one packet. Returns whether there was room.
    fn send(&mut self, peer: Instance, parts: [&[u8]; 2]) -> Result<bool>;

    /// Whether the packets for `peer` would arrive even if this instance exited now.
    fn is_flushed(&self, peer: Instance) -> bool;

    /// Shows the next packet to `take`, if one has come.
    fn receive<T>(&mut self, peer: Instance, take: impl FnOnce(&[u8]) -> T) -> Result<Option<T>>;

    /// Why no packet will come but those that are here.
    fn disconnect(&self, peer: Instance) -> Option<Disconnect>;
}

impl Link for Rings {
    fn send(&mut self, peer: Instance, parts: [&[u8]; 2]) -> Result<bool> {
        self.write(peer, parts)
    }

    fn is_flushed(&self, _: Instance) -> bool {
        true
    }

    fn receive<T>(&mut self, peer: Instance, take: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        self.read(peer, take)
    }

    fn disconnect(&self, peer: Instance) -> Option<Disconnect> {
        self.endpoint.local_disconnect(peer)
    }
}

/// The network, for one look at it.
pub(super) struct Remote<'a> {
    pub net: &'a mut NetState,
    pub unsent: Vec<Route>,
    /// The peers whose end has been read.
    pub ends: &'a mut HashMap<Instance, Disconnect>,
}

impl Link for Remote<'_> {
    fn send(&mut self, peer: Instance, parts: [&[u8]; 2]) -> Result<bool> {
        let route = (peer, Lane::MESSAGES);
        let has_room = self.net.transport.has_room(route);
        if has_room {
            self.net.transport.send(route, &parts);
            // The next look reports an error.
            self.unsent = self.net.flush().unwrap_or_else(|_| vec![route]);
        }
        Ok(has_room)
    }

    fn is_flushed(&self, peer: Instance) -> bool {
        !self.unsent.contains(&(peer, Lane::MESSAGES))
    }

    fn receive<T>(&mut self, peer: Instance, take: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let frame = self.net.transport.receive((peer, Lane::MESSAGES));
        let frame = frame.map_err(|end| self.ends.insert(peer, end)).ok().flatten();
        Ok(frame.map(|frame| take(frame.values())))
    }

    fn disconnect(&self, peer: Instance) -> Option<Disconnect> {
        self.ends.get(&peer).cloned()
    }
}
