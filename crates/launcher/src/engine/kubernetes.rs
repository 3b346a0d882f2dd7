//! Asks each host's pod for a watchdog. The launcher is in a pod too, and never uses the API server.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{env, thread};

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_net::{PortRange, SecureStream};
use podrun_protocol::Link;
use podrun_protocol::handshake::{Login, greeting};
use podrun_protocol::pods::{Backoff, HostRequest, PodQuestion, PodSettings, host_index};

use super::interface::{AgentTarget, Engine, KnownHosts, LostHost};
use crate::inbox::LinkEvent;

/// Its name for `--engine`.
pub const KUBERNETES_ENGINE: &str = "kubernetes";
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);

/// Each host's index, and why the last try has failed. Its thread gives up once that is dropped.
#[derive(Default)]
pub(super) struct Kubernetes(Vec<(usize, Arc<Mutex<String>>)>);

impl Engine for Kubernetes {
    fn name(&self) -> &'static str {
        KUBERNETES_ENGINE
    }

    fn method(&self) -> &'static str {
        "in a pod"
    }

    fn is_default(&self, hosts: &KnownHosts<'_>) -> bool {
        hosts.are_pods
    }

    fn choose_hosts(&self, hosts: &KnownHosts<'_>) -> Result<Vec<ListedHost>, String> {
        let why =
            "--engine kubernetes is for podrun's run, demo, bench and doctor; use one of those";
        Ok(hosts.listed.filter(|_| hosts.are_pods).ok_or(why)?.into())
    }

    fn uses_scheduler(&self) -> bool {
        true
    }

    fn replacement_timeout(&self) -> Option<Duration> {
        PodSettings::of_this_pod().ok().map(|settings| settings.start_timeout)
    }

    /// A pod has its own directory and variables. Only podrun's come from the user's shell.
    fn add_variables(&self, login: &mut Login) {
        (login.directory, login.needs_directory) = Default::default();
        let is_passed = |name: &str| name.starts_with("PODRUN_") && name != "PODRUN_HOME";
        login
            .variables
            .extend(env::vars_os().filter(|(name, _)| is_passed(&name.to_string_lossy())));
    }

    fn start(&mut self, targets: Vec<AgentTarget>, _: Option<PortRange>) -> io::Result<()> {
        let settings = PodSettings::of_this_pod()?;
        for target in targets {
            let (settings, last_error) = (settings.clone(), Arc::default());
            let watched = Arc::downgrade(&last_error);
            self.0.push((host_index(&target.name)?, last_error));
            thread::Builder::new().spawn(move || connect(&settings, &target, &watched))?;
        }
        Ok(())
    }

    fn obstacle(&self, host: usize) -> Option<Error> {
        PodQuestion { index: self.0[host].0, was_connected: false }.ask()
    }

    fn stop(&mut self, host: usize) {
        self.0[host].1 = Arc::default();
    }

    fn explain(&mut self, lost: &LostHost<'_>) -> Error {
        let &LostHost { host, name, was_connected, .. } = lost;
        let told = PodQuestion { index: self.0[host].0, was_connected }.ask();
        told.unwrap_or_else(|| match was_connected {
            true => Error::new(format!(
                "the pod of host {name} has ended without notice, as one does that is OOMKilled; \
                 see `kubectl get events`"
            )),
            false => Error::new(format!(
                "cannot start on host {name}: its pod does not answer ({}); check that it runs, \
                 and that no NetworkPolicy parts the job's pods",
                self.0[host].1.lock().unwrap_or_else(PoisonError::into_inner)
            )),
        })
    }
}

fn connect(settings: &PodSettings, target: &AgentTarget, last_error: &Weak<Mutex<String>>) {
    let mut backoff = Backoff::default();
    loop {
        let error = match open(settings, &target.name).and_then(Link::encrypted) {
            Ok((link, reader)) => return target.events.relay(link, reader),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return target.events.send(LinkEvent::Closed(Some(error.to_string())));
            }
            Err(error) => error,
        };
        let Some(shown) = last_error.upgrade() else { return };
        *shown.lock().unwrap_or_else(PoisonError::into_inner) = error.to_string();
        drop(shown);
        backoff.sleep();
    }
}

/// A pod that is not yet ready, or is ending, closes the stream.
fn open(settings: &PodSettings, host: &str) -> io::Result<SecureStream> {
    let mut stream = settings.connect(host, &HostRequest::Watchdog)?;
    let mut theirs = vec![0; greeting().len()];
    stream.socket().set_read_timeout(Some(GREETING_TIMEOUT))?;
    stream.reader.read_exact(&mut theirs)?;
    if theirs != greeting().as_bytes() {
        let why = "it has another version of podrun; name the image by a tag that does not move";
        return Err(io::Error::new(io::ErrorKind::InvalidData, why));
    }
    stream.socket().set_read_timeout(None).map(|()| stream)
}
