//! What a follower's threads share, and how the user's signals and stdin get to the launcher's pod.

use std::sync::{Condvar, Mutex};
use std::time::Instant;

use podrun_console::Error;
use podrun_launcher::{answer_ctrl_c, read_stdin, stopped_by};
use podrun_process::signals::{self, ENDING, SUSPENDING};
use podrun_protocol::Link;

use crate::lock;
use crate::messages::{CLIENT_TIMEOUT, ToPod, Wishes};

#[derive(Default)]
pub(super) struct Shared {
    pub link: Option<Link>,
    pub wishes: Wishes,
    /// Whether the job no longer depends on this process.
    pub has_detached: bool,
    pub writing_since: Option<Instant>,
}

impl Shared {
    pub(super) fn ending_signals(&self) -> impl Iterator<Item = i32> {
        self.wishes.signals.values().copied().filter(|signal| ENDING.contains(signal))
    }

    fn add_signal(&mut self, signal: i32) {
        self.wishes.signals.insert(self.wishes.signals.len() as u64 + 1, signal);
    }
}

/// A stream that is broken shows as such to its reader too.
pub(super) fn send_wishes(shared: &Mutex<Shared>) {
    let (link, wishes) = {
        let shared = lock(shared);
        (shared.link.clone(), shared.wishes.clone())
    };
    link.map(|link| link.send(&ToPod::Wishes(wishes)));
}

/// Returns an error if this process is to end at once.
pub(super) fn on_signal(shared: &Mutex<Shared>, signal: i32) -> Option<Error> {
    let mut state = lock(shared);
    if state.has_detached {
        // A machine that shuts down signals all its processes, and the job must outlive that.
        return ENDING.contains(&signal).then(|| Error::silent(0));
    } else if ENDING.contains(&signal) && state.link.is_none() && state.ending_signals().count() > 0
    {
        let time = humantime::format_duration(CLIENT_TIMEOUT);
        let cause = format!("the job cannot be reached; it saves and ends by itself within {time}");
        return Some(Error::with_code(stopped_by(signal).code, cause));
    }
    if signal == libc::SIGINT && state.ending_signals().count() == 0 {
        answer_ctrl_c();
    }
    state.add_signal(signal);
    drop(state);
    send_wishes(shared);
    if SUSPENDING.contains(&signal) {
        signals::suspend();
        lock(shared).add_signal(libc::SIGCONT);
        send_wishes(shared);
    }
    None
}

pub(super) fn pass_on_stdin((shared, is_written): &(Mutex<Shared>, Condvar)) {
    for number in 1.. {
        let chunk = read_stdin();
        lock(shared).wishes.stdin = Some((number, chunk.into()));
        send_wishes(shared);
        // The end of stdin is never taken back, so that each launcher's pod gets it.
        drop(is_written.wait_while(lock(shared), |shared| shared.wishes.stdin.is_some()));
    }
}
