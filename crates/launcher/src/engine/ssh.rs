//! Starts a watchdog on each host through `ssh`, whose stdin and stdout are the link.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;
use std::{env, thread};

use podrun_console::Error;
use podrun_layout::hosts::ListedHost;
use podrun_net::PortRange;
use podrun_process::child::{self, CapturedOutput};
use podrun_protocol::Link;
use podrun_protocol::handshake::Login;
use rustix::process::Pid;

use super::interface::{AgentTarget, Engine, KnownHosts, LostHost};
use super::local::EXIT_TIMEOUT;
use crate::inbox::{EventSender, LinkEvent};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);
/// These variables describe this host or this login, and would be wrong on another.
const LOCAL_NAMES: &str = "_ DISPLAY HOME HOST HOSTNAME KRB5CCNAME LOGNAME MAIL OLDPWD PWD SHELL STY TMPDIR USER XAUTHORITY";
const LOCAL_PREFIXES: [&str; 6] =
    ["DBUS_", "SSH_", "TMUX", "WAYLAND_", "XDG_RUNTIME_", "XDG_SESSION_"];

/// Each host's `ssh` process, with its stderr.
#[derive(Default)]
pub(super) struct Ssh(HashMap<usize, (Child, CapturedOutput)>);

impl Engine for Ssh {
    fn name(&self) -> &'static str {
        "ssh"
    }

    fn method(&self) -> &'static str {
        "by ssh"
    }

    fn is_default(&self, hosts: &KnownHosts<'_>) -> bool {
        hosts.listed.is_some()
    }

    fn choose_hosts(&self, hosts: &KnownHosts<'_>) -> Result<Vec<ListedHost>, String> {
        let list = hosts.listed.or(hosts.allocation.map(|allocation| &allocation.nodes[..]));
        Ok(list.ok_or("--engine ssh needs hosts; name them with -H")?.into())
    }

    fn add_variables(&self, login: &mut Login) {
        let is_local = |name: &str| {
            LOCAL_NAMES.split(' ').any(|local| local == name)
                || LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || (name == "CUDA_VISIBLE_DEVICES" && podrun_devices::visible_list_is_local())
        };
        login
            .variables
            .extend(env::vars_os().filter(|(name, _)| !is_local(&name.to_string_lossy())));
    }

    fn start(&mut self, targets: Vec<AgentTarget>, _: Option<PortRange>) -> io::Result<()> {
        for AgentTarget { name, events, .. } in targets {
            let output = CapturedOutput::new()?;
            let (ssh, stream) = podrun_ssh::spawn(&name, "watchdog", &output)?;
            self.0.insert(events.host, (ssh, output));
            thread::Builder::new().spawn(move || connect(stream, &events))?;
        }
        Ok(())
    }

    /// What the login has printed on the way explains no later failure.
    fn on_connected(&mut self, host: usize) {
        self.0[&host].1.clear();
    }

    fn pid(&self, host: usize) -> Option<Pid> {
        self.0.get(&host).map(|(ssh, _)| Pid::from_child(ssh))
    }

    fn stop(&mut self, host: usize) {
        self.0.get_mut(&host).map(|(ssh, _)| child::kill(ssh));
    }

    fn explain(&mut self, lost: &LostHost<'_>) -> Error {
        let (ssh, output) = self.0.get_mut(&lost.host).expect("it was started");
        if lost.reason.is_none() {
            // `ssh` closes the stream before it prints why.
            child::wait(ssh, EXIT_TIMEOUT);
        }
        let lines = output.lines();
        let details = if lines.len() > 1 { output.quoted("ssh") } else { Vec::new() };
        Error { details, ..lost.error(podrun_ssh::explain(lost.name, &lines), lines.last()) }
    }
}

fn connect(stream: UnixStream, events: &EventSender) {
    let mut reader = BufReader::new(stream);
    let link =
        podrun_ssh::handshake(&mut reader, LOGIN_TIMEOUT, || events.send(LinkEvent::Connecting))
            .and_then(|()| reader.get_ref().set_read_timeout(None))
            .and_then(|()| reader.get_ref().set_write_timeout(None))
            .and_then(|()| Link::new(reader.get_ref()));
    match link {
        Ok(link) => events.relay(link, reader),
        Err(error) => events.send(LinkEvent::Closed(match error.kind() {
            io::ErrorKind::Other => Some(error.to_string()),
            io::ErrorKind::WouldBlock => Some(format!(
                "no answer in {LOGIN_TIMEOUT:?}; check that it is up, and that its shell's start-up \
                 files ask nothing"
            )),
            _ => None,
        })),
    }
}
