//! Where watchdogs connect to the launcher, for engines that give us no private stream to a host.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;

use podrun_net::{Key, Listener, PortRange, SecureStream};
use podrun_protocol::Link;
use podrun_protocol::handshake::{Callback, check_version};

use super::interface::AgentTarget;
use crate::inbox::LinkEvent;

/// Admits each target once, until it is dropped.
pub(super) struct CallbackListener {
    _listener: Listener,
    /// The watchdogs' [`Callback::VARIABLE`]. It holds a key, so pass it on as a secret.
    pub value: String,
}

impl CallbackListener {
    /// See [`Callback`] for `host_variable` and `fix`.
    pub fn open(
        targets: Vec<AgentTarget>,
        ports: Option<PortRange>,
        host_variable: &str,
        fix: &str,
    ) -> io::Result<Self> {
        let awaited: HashMap<_, _> =
            targets.into_iter().map(|one| (one.name, one.events)).collect();
        let (key, awaited) = (Key::random()?, Mutex::new(awaited));
        let admit = move |(version, host): (String, String), stream: SecureStream| {
            let Some(events) = awaited.lock().ok().and_then(|mut all| all.remove(&host)) else {
                return;
            };
            let checked = check_version(&version).map_err(io::Error::other);
            match checked.and_then(|()| Link::encrypted(stream)) {
                Ok((link, reader)) => events.relay(link, reader),
                Err(error) => events.send(LinkEvent::Closed(Some(error.to_string()))),
            }
        };
        let listener = Listener::open_in(key, ports, admit)?;
        let addresses = podrun_net::addresses(listener.port());
        let callback =
            Callback { key, addresses, host_variable: host_variable.into(), fix: fix.into() };
        Ok(Self { value: serde_json::to_string(&callback)?, _listener: listener })
    }
}
