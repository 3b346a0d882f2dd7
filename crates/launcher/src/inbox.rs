//! All that the launcher waits for arrives in one queue, so that one thread makes every decision.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use podrun_console::Error;
use podrun_net::message;
use podrun_process::signals::{SUSPENDING, Signals};
use podrun_process::subreaper;
use podrun_protocol::{AgentEvent, Link};
use rustix::process::Pid;

use crate::heartbeat;
use crate::output::printer::PrinterEvent;
use crate::profile::{self, ProfileRequest};
use crate::resize::socket::{Client, ResizeRequest};
use crate::setup::footprint::Footprint;

pub(crate) enum Message {
    /// `generation` tells the agents of this attempt from those of earlier ones.
    Agent {
        generation: usize,
        host: usize,
        event: Box<LinkEvent>,
    },
    Signal(i32),
    Printer(PrinterEvent),
    /// `podrun status` has connected.
    StatusRequest(UnixStream),
    /// `podrun resize` has asked.
    Resize(ResizeRequest, Client),
    /// `podrun profile` has asked.
    Profile(ProfileRequest, profile::Client),
    /// The check of a new layout that has this id has ended.
    Checked(usize, Box<Result<Footprint, Error>>),
}

/// What happens on the link to one agent.
pub(crate) enum LinkEvent {
    /// There is no link yet, but the engine is getting further, as by copying podrun to the host.
    Connecting,
    Connected(Link),
    Received(AgentEvent),
    /// The link has ended, or never began. Without a reason here, the engine's output has it.
    Closed(Option<String>),
}

pub(crate) struct Inbox {
    pub messages: Receiver<Message>,
    pub sender: Sender<Message>,
    /// Children from before we started, such as a shell's `> >(tee log)`. They are not the job's.
    pub spared: Vec<Pid>,
}

impl Inbox {
    /// Makes this process a launcher: takes over its signals and orphans, and starts its debug log.
    /// Call it before any thread starts.
    pub fn open() -> Result<Self, Error> {
        podrun_log::is_requested().map_err(Error::usage)?;
        podrun_log::init("launcher");
        let signals = Signals::capture(&SUSPENDING).map_err(cannot_start)?;
        let spared = subreaper::children();
        subreaper::adopt_orphans().map_err(cannot_start)?;
        let (sender, messages) = mpsc::channel();
        let for_signals = sender.clone();
        let pass_on = move |(signal, _)| for_signals.send(Message::Signal(signal)).is_ok();
        let watch = move || while signals.next().is_ok_and(&pass_on) {};
        thread::Builder::new().spawn(watch).map_err(cannot_start)?;
        Ok(Self { messages, sender, spared })
    }
}

pub(crate) fn cannot_start(error: io::Error) -> Error {
    Error::new(format!("cannot start the job: {error}"))
}

/// Puts one agent's events into the inbox, from any thread.
pub(crate) struct EventSender {
    pub generation: usize,
    pub host: usize,
    pub inbox: Sender<Message>,
}

impl EventSender {
    pub fn send(&self, event: LinkEvent) {
        let Self { generation, host, .. } = *self;
        let _ = self.inbox.send(Message::Agent { generation, host, event: Box::new(event) });
    }

    /// Reports a new link, and then all that comes from its `reader`. Returns when it has closed.
    pub fn relay(&self, link: Link, mut reader: impl Read) {
        match heartbeat::start(link) {
            Ok(link) => self.send(LinkEvent::Connected(link)),
            Err(error) => return self.send(LinkEvent::Closed(Some(error.to_string()))),
        }
        while let Ok(event) = message::receive(&mut reader) {
            match event {
                AgentEvent::Log(line) => podrun_log::write(&line),
                event => self.send(LinkEvent::Received(event)),
            }
        }
        self.send(LinkEvent::Closed(None));
    }
}
