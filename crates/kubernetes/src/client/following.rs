//! The thread that takes a job's output and its record from the launcher's pod, until it has ended.
//! A broken stream is opened again, to the same pod or to its successor.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use podrun_console::{self as console, Error, FailureKind};
use podrun_launcher::stopped_by;
use podrun_net::message;
use podrun_protocol::{JobResult, Link};

use super::manifests::{CONTAINER, UNCOLLECTED_TIME};
use super::mirror::Mirror;
use super::objects::{self, Objects, Role, Snapshot};
use super::obstacles;
use super::session::Session;
use super::waiting::{Wait, start_timeout};
use super::wishes::{Shared, send_wishes};
use crate::messages::{
    Bundle, CLIENT_TIMEOUT, Channel, ENDING_PREFIX, Ending, FromPod, HandOver, Hello, Outcome,
    PING_INTERVAL, ToPod, Welcome,
};
use crate::{in_background, lock};

/// A launcher's pod that runs, and cannot be reached for so long at the start, never will be.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(30);

/// How following ends.
pub(crate) enum Parting {
    Ended(Outcome),
    /// The job may still run, and its record stays open.
    Left(Error),
}

/// Called once the job is in the cluster's hands, with its name.
pub(crate) type OnDetach = Box<dyn FnOnce(&str) + Send>;

pub(crate) struct Follower {
    pub objects: Objects,
    pub mirror: Option<Mirror>,
    /// Only the command that has started the job has it.
    pub bundle: Option<Bundle>,
    /// `None` unless the job is detached, and its command has yet to return.
    pub on_detach: Option<OnDetach>,
    pub is_detached: bool,
    /// Whether that command does not wait for the instances to start.
    pub detaches_early: bool,
}

pub(super) struct Following {
    follower: Follower,
    shared: Arc<(Mutex<Shared>, Condvar)>,
    /// What a pod without a bundle may start from: nothing at first, or else the last pod's state.
    offer: Option<Option<HandOver>>,
    has_connected: bool,
    outputs: [File; 2],
}

impl Following {
    pub fn new(follower: Follower, shared: Arc<(Mutex<Shared>, Condvar)>) -> io::Result<Self> {
        let copy = |stream: BorrowedFd<'_>| stream.try_clone_to_owned().map(File::from);
        let outputs = [copy(io::stdout().as_fd())?, copy(io::stderr().as_fd())?];
        let offer = follower.bundle.is_some().then_some(None);
        Ok(Self { follower, shared, offer, has_connected: false, outputs })
    }

    pub fn run(mut self, result: &Sender<Parting>) {
        let parting = self.follow();
        if let Parting::Ended(outcome) = &parting {
            if let Some(mirror) = &mut self.follower.mirror {
                let ended = JobResult { result: outcome.clone().map(drop), record: None };
                warn_on_error(mirror.finish(&ended));
            }
            if let Err(error) = self.follower.objects.remove() {
                console::warn(format!("{}; Kubernetes removes them by itself", error.cause));
            }
        }
        // The record counts as live until the objects are gone, so that `podrun stop` waits for that.
        drop(self);
        drop(result.send(parting));
    }

    fn follow(&mut self) -> Parting {
        let objects = self.follower.objects.clone();
        // A command that asks for a job's state must not wait for a cluster that is away.
        let is_revived = self.follower.bundle.is_none();
        loop {
            let (mut wait, mut unreached_since) = (Wait::for_replacement(&objects), None);
            let session = loop {
                let timeout =
                    if is_revived && !self.has_connected { Duration::ZERO } else { CLIENT_TIMEOUT };
                let snapshot = match wait.look(timeout) {
                    Ok(snapshot) => snapshot,
                    Err(error) => return Parting::Left(error),
                };
                match snapshot.map(|it| self.connect(&it, &mut wait, &mut unreached_since)) {
                    Some(Err(parting)) => return parting,
                    Some(Ok(Some(session))) => break session,
                    _ => thread::sleep(wait.pause()),
                }
            };
            let outcome = self.listen(session);
            lock(&self.shared.0).link = None;
            if let Ok(Some(outcome)) = outcome {
                return Parting::Ended(outcome);
            }
        }
    }

    /// Returns `None` if it is to be tried again.
    fn connect(
        &mut self,
        snapshot: &Snapshot,
        wait: &mut Wait<'_>,
        unreached_since: &mut Option<Instant>,
    ) -> Result<Option<Session>, Parting> {
        let ended = |error| Parting::Ended(Err(error));
        if let Some(pod) = snapshot.launcher() {
            let position = self.follower.mirror.as_ref().map(|mirror| mirror.remote.position);
            let own = lock(&self.shared.0).wishes.position;
            let hello = Hello::Follow(position.filter(|_| !self.has_connected).unwrap_or(own));
            let error = match Session::open(&self.follower.objects.kubectl, pod, &hello) {
                Ok(session) => return Ok(Some(session)),
                Err(error) => error,
            };
            let waited = unreached_since.get_or_insert_with(Instant::now).elapsed();
            return match (self.has_connected, self.follower.bundle.is_some()) {
                (false, true) if error.is_usage() || waited > FIRST_CONTACT_TIMEOUT => {
                    Err(ended(error))
                }
                (false, false) if error.is_usage() || wait.is_notable() => {
                    Err(Parting::Left(error))
                }
                // A pod on a lost node seems to run for some minutes more, and is then replaced.
                _ if waited > start_timeout(self.follower.objects.wait) => {
                    Err(Parting::Left(error))
                }
                _ => Ok(None),
            };
        }
        *unreached_since = None;
        if let Some(pod) =
            snapshot.pods(Role::Launcher).into_iter().find(|pod| obstacles::has_succeeded(pod))
        {
            return Err(self.collect(objects::name(pod).unwrap_or_default()));
        } else if let Some(signal) = lock(&self.shared.0).ending_signals().next() {
            return Err(ended(stopped_by(signal)));
        } else if snapshot.job(Role::Launcher).is_null() {
            let mut cause = "the job was deleted from Kubernetes".to_owned();
            if !self.has_connected && self.follower.is_detached {
                cause += &format!(
                    ", or has ended over {} ago",
                    humantime::format_duration(UNCOLLECTED_TIME)
                );
            }
            return Err(ended(Error {
                kind: FailureKind::Stopped,
                ..Error::with_code(143, cause)
            }));
        }
        if self.follower.bundle.is_none() {
            self.detach();
        }
        wait.are_running(snapshot, &[Role::Launcher]).map(|_| None).map_err(ended)
    }

    /// Takes the ending from the output of a pod that has finished while nobody followed it.
    fn collect(&mut self, pod: &str) -> Parting {
        let arguments = ["logs", pod, "--container", CONTAINER];
        let output =
            match self.follower.objects.kubectl.run("read the launcher's log", &arguments, &[]) {
                Ok(output) => output,
                Err(error) => return Parting::Left(error),
            };
        let parse = |at: usize| {
            Some((at, serde_json::from_slice::<Ending>(&output[at + ENDING_PREFIX.len()..]).ok()?))
        };
        let Some((at, ending)) =
            memchr::memmem::rfind(&output, ENDING_PREFIX.as_bytes()).and_then(parse)
        else {
            return Parting::Ended(Err(Error::new(
                "the job has ended, but its node has dropped the log that said how",
            )));
        };
        self.in_mirror(|mirror| {
            mirror.meet(ending.position.pod)?;
            mirror.add_to_log(&output[..at], ending.position.offsets[Channel::Log as usize])?;
            mirror.update(&ending.files)
        });
        Parting::Ended(ending.outcome)
    }

    /// Returns the job's outcome, or else when the stream is to be opened again.
    fn listen(&mut self, mut session: Session) -> Result<Option<Outcome>, Error> {
        let Welcome { pod, has_bundle } = session.receive()?;
        self.in_mirror(|mirror| mirror.meet(pod));
        if let (Some(bundle), Some(hand_over), false) =
            (&self.follower.bundle, &self.offer, has_bundle)
        {
            let sent = message::send(&session.stream, &ToPod::TakeBundle(hand_over.clone()));
            sent.and_then(|()| bundle.send(&session.stream))
                .map_err(|error| session.explain(&error))?;
        }
        let link = Link::new(&session.stream).map_err(Error::new)?;
        let mut shared = lock(&self.shared.0);
        if shared.wishes.position.pod != pod {
            let stored = self.follower.mirror.as_ref().map(|mirror| mirror.remote.position);
            shared.wishes.position = stored.unwrap_or_default();
            shared.wishes.position.pod = pod;
        }
        (shared.link, self.has_connected) = (Some(link.clone()), true);
        drop(shared);
        send_wishes(&self.shared.0);
        loop {
            match session.receive()? {
                FromPod::Bytes(channel, bytes, end) => self.on_bytes(channel, &bytes, end),
                FromPod::StdinWritten(number) => {
                    lock(&self.shared.0).wishes.stdin.take_if(|(own, _)| *own == number);
                    self.shared.1.notify_all();
                }
                FromPod::Files(files) => self.in_mirror(|mirror| mirror.update(&files)),
                FromPod::Alive { has_started } => {
                    self.offer = None;
                    if has_started || self.follower.detaches_early {
                        self.detach();
                    }
                }
                FromPod::Question(question) => {
                    let (objects, link) = (self.follower.objects.clone(), link.clone());
                    let answer = move || {
                        link.send(&ToPod::Answer(question.clone(), objects.answer(&question)))
                    };
                    drop(in_background(answer));
                }
                FromPod::Leaving(hand_over) => {
                    self.offer = Some(Some(hand_over));
                    return Ok(confirm(&link, session).and(None));
                }
                FromPod::Ended(Ending { outcome, files, .. }) => {
                    self.in_mirror(|mirror| mirror.update(&files));
                    confirm(&link, session);
                    return Ok(Some(outcome));
                }
            }
        }
    }

    fn on_bytes(&mut self, channel: Channel, bytes: &[u8], end: u64) {
        let at = channel as usize;
        if channel == Channel::Log {
            self.in_mirror(|mirror| mirror.add_to_log(bytes, end));
        } else if !self.follower.is_detached
            || (self.follower.bundle.is_some() && self.follower.on_detach.is_some())
        {
            lock(&self.shared.0).writing_since = Some(Instant::now());
            let is_closed = self.outputs[at].write_all(bytes).is_err();
            let shared = &mut *lock(&self.shared.0);
            (shared.writing_since, shared.wishes.is_closed[at]) = (None, is_closed);
        }
        lock(&self.shared.0).wishes.position.offsets[at] = end;
    }

    fn detach(&mut self) {
        if let Some(on_detach) = self.follower.on_detach.take() {
            lock(&self.shared.0).has_detached = true;
            // Whoever reads our output waits until every copy of it is closed.
            if let (Ok(first), Ok(second)) = (File::open("/dev/null"), File::open("/dev/null")) {
                self.outputs = [first, second];
            }
            on_detach(self.follower.mirror.as_ref().map_or("", Mirror::id));
        }
    }

    /// A full disk must not end the job.
    fn in_mirror(&mut self, change: impl FnOnce(&mut Mirror) -> io::Result<()>) {
        if let Some(mirror) = &mut self.follower.mirror {
            warn_on_error(change(mirror));
        }
    }
}

/// Waits for the pod to close the stream, or kubectl might be ended before it has passed this on.
fn confirm(link: &Link, mut session: Session) -> Option<()> {
    link.send(&ToPod::Collected).ok()?;
    message::receive(&session.set_timeout(Some(PING_INTERVAL)).stream).ok()
}

fn warn_on_error(result: io::Result<()>) {
    static WARNING: std::sync::Once = std::sync::Once::new();
    if let Err(error) = result {
        WARNING.call_once(|| console::warn(format!("cannot keep the run record: {error}")));
    }
}
