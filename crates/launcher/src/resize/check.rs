//! Tries the set-up of a new layout while the job trains on. It claims nothing.
//!
//! A child process does it, since a set-up waits for hosts, and kills the orphans of its process.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Sender;
use std::thread::{self, JoinHandle};

use podrun_console::Error;
use podrun_devices::reservation::Reservation;
use podrun_net::{Key, message};
use podrun_process::child;
use podrun_protocol::Program;
use serde::{Deserialize, Serialize};

use super::target::Target;
use crate::inbox::{Inbox, Message, cannot_start};
use crate::setup::faulty::FaultyDevice;
use crate::setup::footprint::{Footprint, OwnClaims};
use crate::setup::prepare;
use crate::setup::session::Setup;
use crate::spec::{DeviceAccess, JobSpec, Resources};

#[derive(Serialize, Deserialize)]
struct Question {
    target: Target,
    program: Program,
    uses_gpus: bool,
    own_claims: OwnClaims,
    faulty: Vec<FaultyDevice>,
    /// Whether the check is of no use unless a missing host answers.
    awaits_return: bool,
    partitions: Option<Result<Vec<Reservation>, Error>>,
}

/// A check that may still run. Dropping it ends it, and waits for that.
pub(crate) struct Check {
    /// Its [`Message::Checked`] has this number.
    pub id: usize,
    stream: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Check {
    /// Starts it without waiting.
    pub fn start(
        spec: &JobSpec,
        (present, target): (&Footprint, &Target),
        awaits_return: bool,
        inbox: Sender<Message>,
    ) -> io::Result<Self> {
        static IDS: AtomicUsize = AtomicUsize::new(0);
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        let mut question = Question {
            target: target.clone(),
            program: spec.program.clone(),
            uses_gpus: spec.resources.uses_gpus,
            own_claims: present.claims.clone(),
            faulty: spec.resources.access.faulty.clone(),
            awaits_return,
            partitions: None,
        };
        let read_partitions = spec.resources.access.read_partitions.clone();
        let (stream, theirs) = UnixStream::pair()?;
        let ours = stream.try_clone()?;
        let thread = thread::Builder::new().spawn(move || {
            question.partitions = read_partitions.map(|read| read());
            let answer = ask(&question, &ours, theirs.into()).unwrap_or_else(|error| {
                Err(Error::new(format!("the check of the new layout broke off: {error}")))
            });
            drop(inbox.send(Message::Checked(id, Box::new(answer))));
        })?;
        Ok(Self { id, stream, thread: Some(thread) })
    }

    /// Has it end soon.
    pub fn cancel(&self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Check {
    fn drop(&mut self) {
        self.cancel();
        self.thread.take().map(JoinHandle::join);
    }
}

fn ask(
    question: &Question,
    ours: &UnixStream,
    theirs: OwnedFd,
) -> io::Result<Result<Footprint, Error>> {
    let mut command = child::internal_command("resize-check");
    command.stdin(theirs.try_clone()?).stdout(theirs).stderr(Stdio::null());
    let mut checker = child::spawn(command, None)?;
    let answer = message::send(ours, question).and_then(|()| message::receive(ours));
    let _ = ours.shutdown(Shutdown::Write);
    let _ = checker.wait();
    answer
}

/// Runs this process as the child that checks a new layout.
pub fn serve() -> io::Result<()> {
    let answer = answer(message::receive(io::stdin())?);
    message::send(io::stdout(), &answer).and_then(|()| io::stdout().flush())
}

fn answer(question: Question) -> Result<Footprint, Error> {
    let Question { target, program, uses_gpus, own_claims, faulty, awaits_return, partitions } =
        question;
    let inbox = Inbox::open()?;
    let sender = inbox.sender.clone();
    // The launcher closes our stdin when it needs no answer any more, or dies.
    let watch = move || {
        let _ = io::stdin().read(&mut [0]);
        drop(sender.send(Message::Signal(libc::SIGTERM)));
    };
    thread::Builder::new().spawn(watch).map_err(cannot_start)?;

    let (program, own_claims) = (Some(&program), &own_claims[..]);
    let setup = Setup { program, uses_gpus, own_claims, ..Setup::new(&target.hosts, &inbox) };
    let lost =
        if awaits_return { still_lost(&setup, &target.may_lack)? } else { target.may_lack.clone() };
    let setup = Setup { was_lost: Some(&lost), min_hosts: target.min_hosts(), ..setup };
    let access = DeviceAccess {
        partition: target.partition.clone(),
        read_partitions: partitions.map(|read| Arc::new(move || read.clone()) as Arc<_>),
        faulty,
        ..DeviceAccess::default()
    };
    let hosts = target.hosts.clone();
    let resources = Resources { request: target.request, hosts, uses_gpus, access };
    let planned = prepare(&setup, &resources, false)?.footprint;
    target.accept(&planned).map(|()| planned)
}

/// Tries the `missing` hosts alone, which spares those that train a login. Fails if none answers.
fn still_lost(setup: &Setup<'_>, missing: &[bool]) -> Result<Vec<bool>, Error> {
    let ids: Vec<_> = (0..missing.len()).filter(|&host| missing[host]).collect();
    let mut hosts = setup.hosts.clone();
    hosts.list = ids.iter().map(|&host| setup.hosts.list[host].clone()).collect();
    let (all, mut lost) = (vec![true; ids.len()], missing.to_vec());
    let alone = Setup { hosts: &hosts, was_lost: Some(&all), ..*setup };
    let key = Key::random().map_err(cannot_start)?;
    let (_, answers) = alone.connect(key, ids.len().saturating_sub(1))?;
    answers.given.iter().for_each(|&(nth, _)| lost[ids[nth]] = false);
    Ok(lost)
}
