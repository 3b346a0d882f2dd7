//! The first process of a host's pod. As sshd would, it starts a watchdog for each link of the
//! launcher. It also keeps what a new launcher's pod would need.

use std::collections::HashSet;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use podrun_console as console;
use podrun_net::{Listener, SecureStream, message};
use podrun_process::signals::Signals;
use podrun_process::{child, readable};
use podrun_protocol::pods::{HostRequest, PodSettings};
use rustix::process::{Pid, Signal, kill_process};

use super::TO_BE_REPLACED;
use crate::messages::{Bundle, Control, HandOver, SILENCE_TIMEOUT};
use crate::{in_background, lock};

const POLL: Duration = Duration::from_millis(20);

struct State {
    bundle: Option<Arc<Bundle>>,
    hand_over: HandOver,
    /// Only one launcher's pod is served, so a new one waits until the old one has let go.
    is_controlled: bool,
    last_contact: Instant,
    watchdogs: HashSet<Pid>,
    /// The code with which the pod exits, once its watchdogs have.
    exit_code: Option<i32>,
}

/// Runs until the job has ended, or the pod is told to.
pub fn serve_host_pod() -> io::Result<()> {
    let (signals, settings) = (Signals::capture(&[])?, PodSettings::of_this_pod()?);
    let index = env::var("JOB_COMPLETION_INDEX").ok().and_then(|index| index.parse().ok());
    let key = settings.key()?.for_host(index.ok_or(io::Error::other("the pod has no index"))?);
    let (bundle, hand_over, is_controlled, watchdogs, exit_code) = Default::default();
    let last_contact = Instant::now();
    let state = State { bundle, hand_over, is_controlled, last_contact, watchdogs, exit_code };
    let state = Arc::new(Mutex::new(state));
    let shared = Arc::clone(&state);
    let _listener = Listener::open(key, settings.port, move |request, stream| match request {
        HostRequest::Watchdog => drop(run_watchdog(&shared, stream)),
        HostRequest::Control => serve_control(&shared, stream),
    })?;
    loop {
        let [has_signal] = readable([signals.as_fd()], Some(POLL))?;
        let state = &mut *lock(&state);
        if has_signal && signals.next().is_ok() {
            state.exit_code.get_or_insert(TO_BE_REPLACED);
            state.watchdogs.iter().for_each(|&pid| _ = kill_process(pid, Signal::TERM));
        }
        if state.last_contact.elapsed() > settings.start_timeout && state.exit_code.is_none() {
            console::note("the launcher's pod does not call, so the job ends");
            state.exit_code = Some(0);
        }
        if let Some(code) = state.exit_code.filter(|_| state.watchdogs.is_empty()) {
            process::exit(code);
        }
    }
}

fn run_watchdog(state: &Mutex<State>, stream: SecureStream) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    let (socket, to_watchdog) = (stream.socket().try_clone()?, ours.try_clone()?);
    let mut command = child::internal_command("watchdog");
    command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
    let mut watchdog = {
        let state = &mut *lock(state);
        if state.bundle.is_none() || state.exit_code.is_some() {
            return Ok(());
        }
        child::spawn(command, None).inspect(|it| _ = state.watchdogs.insert(Pid::from_child(it)))?
    };
    let SecureStream { mut reader, mut writer, .. } = stream;
    let _ = in_background(move || {
        let _ = io::copy(&mut reader, &mut &to_watchdog);
        to_watchdog.shutdown(Shutdown::Write)
    });
    let _ = io::copy(&mut &ours, &mut writer);
    let _ = ours.shutdown(Shutdown::Both).and(socket.shutdown(Shutdown::Write));
    // It is reaped under the lock, so that its id is never signalled after that.
    loop {
        let mut state = lock(state);
        if !matches!(watchdog.try_wait(), Ok(None)) {
            state.watchdogs.remove(&Pid::from_child(&watchdog));
            return Ok(());
        }
        drop(state);
        thread::sleep(POLL);
    }
}

fn serve_control(state: &Mutex<State>, mut stream: SecureStream) {
    if !std::mem::replace(&mut lock(state).is_controlled, true) {
        let _ = answer_control(state, &mut stream);
        lock(state).is_controlled = false;
    }
}

fn answer_control(state: &Mutex<State>, stream: &mut SecureStream) -> io::Result<()> {
    stream.socket().set_read_timeout(Some(SILENCE_TIMEOUT))?;
    stream.socket().set_write_timeout(Some(SILENCE_TIMEOUT))?;
    let SecureStream { reader, writer, .. } = stream;
    let held = Some(lock(state)).filter(|it| it.bundle.is_some()).map(|it| it.hand_over.clone());
    message::send(&mut *writer, &held)?;
    loop {
        let mut answer = Ok(());
        match message::receive(&mut *reader)? {
            Control::GiveBundle => {
                let bundle = lock(state).bundle.clone();
                bundle.ok_or(io::ErrorKind::NotFound)?.send(&mut *writer)?;
            }
            Control::TakeBundle(hand_over) => {
                let bundle = Bundle::receive(&mut *reader)?;
                answer = unpack(&bundle.files).map_err(|error| error.to_string());
                let state = &mut *lock(state);
                (state.bundle, state.hand_over) =
                    (answer.is_ok().then(|| bundle.into()), hand_over);
            }
            Control::Keep(hand_over) => lock(state).hand_over = hand_over,
            Control::Ping => {}
            Control::End => lock(state).exit_code = Some(0),
        }
        lock(state).last_contact = Instant::now();
        message::send(&mut *writer, &answer)?;
    }
}

/// With files, the working directory is an empty volume of ours.
fn unpack(files: &[u8]) -> io::Result<()> {
    if files.is_empty() { Ok(()) } else { tar::Archive::new(files).unpack(".") }
}
