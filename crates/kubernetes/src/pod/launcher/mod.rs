//! The first process of the launcher's pod. It starts the launcher, keeps its output for the user's
//! commands, and ends the hosts' pods after it. If this pod is evicted, the next one goes on.

pub(crate) mod child;
mod clients;
mod files;
mod hosts;
mod spool;
mod state;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process;
use std::sync::Arc;
use std::time::{Duration, Instant};

use humantime::format_duration;
use podrun_console::{Error, FailureKind};
use podrun_launcher::{reword_as_eviction, stopped_by};
use podrun_process::signals::{self, ENDING, Signals};
use podrun_process::{ExitReason, readable, user_socket};
use podrun_protocol::pods::PodSettings;
use podrun_record::{Record, Recovery};
use rustix::process::Pid;

use self::child::Launcher;
use self::files::LogTail;
use self::state::{Pod, State};
use super::TO_BE_REPLACED;
use crate::messages::{CLIENT_TIMEOUT, CLIENTS, Channel, ENDING_PREFIX, Ending, FromPod, Outcome};
use crate::{in_background, lock};

const POLL: Duration = Duration::from_millis(20);
/// The first pod gets its bundle from the client within this time, unless the hosts' pods are slow.
const FIRST_CALL_DELAY: Duration = Duration::from_secs(5);
/// The time that a live peer has to take our last message.
const LAST_MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
const POD_IS_LOST: &str = "the launcher's pod was evicted, deleted or lost";

struct Main {
    pod: Arc<Pod>,
    signals: Signals,
    start: Instant,
    log: LogTail,
    /// The hosts that have a thread.
    num_controlled: usize,
    is_evicted: bool,
}

/// Runs until the job has ended, or the pod is told to.
pub fn serve_launcher_pod() -> io::Result<()> {
    let (signals, pod) = (Signals::capture(&[])?, Arc::new(Pod::new()?));
    listen(&pod, CLIENTS, clients::serve)?;
    listen(&pod, PodSettings::QUESTIONS, clients::answer_question)?;
    let (start, log) = (Instant::now(), LogTail::default());
    let mut main = Main { pod, signals, start, log, num_controlled: 0, is_evicted: false };
    let outcome = main.run()?;
    let is_cut_short = matches!(outcome, Err(Error { kind: FailureKind::Stopped, .. }));
    let may_go_on = main.pod.change(|State { is_stopped, hand_over, .. }| {
        !*is_stopped && hand_over.progress.as_ref().is_none_or(|progress| progress.may_go_on)
    });
    if main.is_evicted && is_cut_short && may_go_on { main.leave() } else { main.end(outcome) }
}

fn listen(
    pod: &Arc<Pod>,
    name: &str,
    serve: fn(&Arc<Pod>, &UnixStream) -> io::Result<()>,
) -> io::Result<()> {
    let (listener, pod) = (user_socket::listen_as(name)?, Arc::clone(pod));
    in_background(move || {
        for stream in listener.incoming().flatten().filter(user_socket::is_same_user) {
            let pod = Arc::clone(&pod);
            drop(in_background(move || serve(&pod, &stream)));
        }
    })
}

impl Main {
    fn run(&mut self) -> io::Result<Outcome> {
        let bundle = loop {
            self.tick()?;
            if let Some(error) = self.why_not_launch() {
                return Ok(Err(error));
            }
            let state = self.pod.state();
            if let Some(bundle) = state.bundle.clone().filter(|_| state.may_launch) {
                break bundle;
            }
        };
        if let Err(error) = self.take_over() {
            return Ok(Err(error));
        }
        let Launcher { mut process, readers } = child::spawn(&self.pod, &bundle.order)?;
        let status = loop {
            self.tick()?;
            let pid = Pid::from_child(&process).as_raw_pid();
            let pending = std::mem::take(&mut self.pod.state().signals);
            pending.into_iter().for_each(|signal| signals::send_raw(pid, signal));
            if let Some(status) = process.try_wait()? {
                break ExitReason::from(status);
            }
        };
        while !readers.iter().all(|reader| reader.is_finished()) {
            self.tick()?;
        }
        self.log.pass_on(&self.pod);
        let unexplained = match status {
            // It has got the signal before it could take it.
            ExitReason::Signal(signal) if ENDING.contains(&signal) => stopped_by(signal),
            _ => Error::with_code(status.exit_code().max(1), format!("the launcher {status}")),
        };
        Ok(self.pod.state().outcome.take().unwrap_or(Err(unexplained)))
    }

    /// Waits for a moment, and does what is due at any time.
    fn tick(&mut self) -> io::Result<()> {
        if readable([self.signals.as_fd()], Some(POLL))? == [true] && self.signals.next().is_ok() {
            self.is_evicted = true;
            self.pod.change(|state| state.signals.extend([libc::SIGTERM, libc::SIGCONT]));
        }
        self.log.pass_on(&self.pod);
        let mut state = self.pod.state();
        let may_call = state.bundle.is_some() || self.start.elapsed() > FIRST_CALL_DELAY;
        while may_call && self.num_controlled < hosts::count(&self.pod, &state) {
            let (pod, index) = (Arc::clone(&self.pod), self.num_controlled);
            in_background(move || hosts::control(&pod, index))?;
            self.num_controlled += 1;
        }
        let follower = &mut state.follower;
        if follower.is_suspended && follower.stream.is_some() {
            follower.last_contact = Some(Instant::now());
        }
        let silence = follower.last_contact.unwrap_or(self.start).elapsed();
        if state.bundle.is_some() && state.waits_for_follower() && silence > CLIENT_TIMEOUT {
            drop(state);
            let time = format_duration(CLIENT_TIMEOUT);
            self.warn(&format!(
                "the command has not been heard of for {time}, so the job is stopped"
            ));
            self.pod.change(|state| {
                state.follower.is_given_up = true;
                state.stop(libc::SIGHUP);
            });
        }
        Ok(())
    }

    fn why_not_launch(&self) -> Option<Error> {
        let (state, waited) = (self.pod.state(), self.start.elapsed());
        let is_orphaned =
            state.has_met_new_host && waited > CLIENT_TIMEOUT && state.follower.stream.is_none();
        if let Some(Err(error)) = &state.outcome {
            Some(error.clone())
        } else if let Some(&signal) = state.signals.iter().find(|it| ENDING.contains(it)) {
            Some(stopped_by(signal))
        } else if waited > self.pod.settings.start_timeout
            || (is_orphaned && state.controlled.len() == self.num_controlled)
        {
            let fix = "start it again, and it resumes from its checkpoints";
            Some(Error::new(format!("all pods that knew the job were lost at once; {fix}")))
        } else {
            None
        }
    }

    /// Does nothing in the job's first launcher's pod.
    fn take_over(&self) -> Result<(), Error> {
        let hand_over = self.pod.state().hand_over.clone();
        let Some(progress) = hand_over.progress else { return Ok(()) };
        let record = hand_over.record.and_then(|text| serde_json::from_str(&text).ok());
        let mut record = Record {
            ending: None,
            socket: None,
            resize_socket: None,
            profile_socket: None,
            ..record.unwrap_or_default()
        };
        if progress.may_go_on {
            record.restarts += 1;
            record.recoveries.push(Recovery { cause: POD_IS_LOST.into(), ..Recovery::default() });
            self.warn(&format!("{POD_IS_LOST}; the job goes on with a new pod"));
        }
        *lock(&self.pod.earlier) = Some(record);
        progress.may_go_on.then_some(()).ok_or_else(|| without_resume(Error::new(POD_IS_LOST)))
    }

    fn warn(&self, text: &str) {
        let line = format!("podrun: warning: {text}\n");
        files::add_to_log(&self.pod, line.as_bytes());
        self.pod.change(|state| state.push(Channel::Stderr, line.as_bytes()));
    }

    fn leave(&self) -> ! {
        let record = files::record_text(&self.pod);
        self.pod.change(|State { hand_over, follower, may_launch, .. }| {
            // A pod that has never had the newest state must not pass its own for that.
            if *may_launch {
                (hand_over.serial, hand_over.record) = (hand_over.serial + 1, record);
                follower.last_message = Some(FromPod::Leaving(hand_over.clone()).into());
            }
        });
        self.await_follower(LAST_MESSAGE_TIMEOUT);
        process::exit(TO_BE_REPLACED)
    }

    fn await_follower(&self, timeout: Duration) {
        let is_done =
            |State { follower, .. }: &State| follower.has_collected || follower.stream.is_none();
        drop(self.pod.wait_until(timeout, is_done));
    }

    fn end(&mut self, mut outcome: Outcome) -> io::Result<()> {
        if let Err(error @ Error { kind: FailureKind::Stopped, .. }) = &mut outcome
            && self.is_evicted
            && !self.pod.state().is_stopped
        {
            reword_as_eviction(error, POD_IS_LOST);
            *error = without_resume(error.clone());
        }
        let ending =
            Ending { outcome, files: files::read(&self.pod), position: self.pod.end_position() };
        let line = serde_json::to_string(&ending)?;
        self.pod.change(|state| {
            (state.is_over, state.follower.last_message) =
                (true, Some(FromPod::Ended(ending).into()));
        });
        // The API server may be away just now.
        let is_awaited = |state: &State| {
            state.bundle.is_some() && state.waits_for_follower() && !state.follower.has_collected
        };
        while is_awaited(&self.pod.state()) && !self.is_evicted {
            self.tick()?;
        }
        self.await_follower(LAST_MESSAGE_TIMEOUT);
        drop(self.pod.wait_until(LAST_MESSAGE_TIMEOUT, |state| state.controlled.is_empty()));
        if !self.pod.state().follower.has_collected {
            writeln!(io::stdout(), "{ENDING_PREFIX}{line}")?;
        }
        Ok(())
    }
}

fn without_resume(mut error: Error) -> Error {
    error.details.push(format!("podrun: no restart: {}", podrun_launcher::NO_RESUME));
    error
}
