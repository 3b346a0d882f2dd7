//! Follows a job to its end: starts the threads that do so, and takes this process's signals.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc::{self, TryRecvError};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use podrun_console::{self as console, Error};
use podrun_launcher::stopped_by;
use podrun_process::readable;
use podrun_process::signals::Signals;
use podrun_record::RecordStore;

use super::following::{Follower, Following, Parting};
use super::mirror::Mirror;
use super::wishes::{Shared, on_signal, pass_on_stdin, send_wishes};
use crate::messages::PING_INTERVAL;
use crate::{in_background, lock};

const POLL: Duration = Duration::from_millis(20);
/// After a signal, how long we wait for a reader that does not take our output.
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

impl Follower {
    /// Returns once the job has ended and its objects are gone, or it has been left alone.
    pub fn run(self, signals: &Signals) -> io::Result<Parting> {
        let (shared, (sender, result)) =
            (Arc::<(Mutex<Shared>, Condvar)>::default(), mpsc::channel());
        let (objects, reads_stdin) = (self.objects.clone(), !self.is_detached);
        let following = Following::new(self, Arc::clone(&shared))?;
        in_background(move || following.run(&sender))?;
        let (for_pings, for_stdin) = (Arc::clone(&shared), Arc::clone(&shared));
        in_background(move || {
            loop {
                thread::sleep(PING_INTERVAL);
                send_wishes(&for_pings.0);
            }
        })?;
        if reads_stdin {
            in_background(move || pass_on_stdin(&for_stdin))?;
        }
        loop {
            match result.try_recv() {
                Ok(parting) => return Ok(parting),
                Err(TryRecvError::Disconnected) => return Err(io::ErrorKind::BrokenPipe.into()),
                Err(TryRecvError::Empty) => {}
            }
            if readable([signals.as_fd()], Some(POLL))? == [true]
                && let Some(error) = on_signal(&shared.0, signals.next()?.0)
            {
                return Ok(Parting::Left(error));
            }
            let state = lock(&shared.0);
            let is_stuck =
                state.writing_since.is_some_and(|time| time.elapsed() > LAST_OUTPUT_TIMEOUT);
            if let Some(signal) = state.ending_signals().next().filter(|_| is_stuck) {
                // The error is silent, since printing it might block on the same reader.
                return Ok(Parting::Left(
                    objects.delete().err().unwrap_or(Error::silent(stopped_by(signal).code)),
                ));
            }
        }
    }
}

/// Runs this process as the follower of a job that has none. Its stdout ends once the record is
/// up to date.
pub fn serve_follower(id: &str) -> Result<(), Error> {
    let follow = || {
        let signals = Signals::capture(&[])?;
        let Some(mirror) = Mirror::reopen(RecordStore::locate()?.entry(id))? else {
            return Ok(None);
        };
        let (objects, on_detach) = (
            mirror.remote.objects.clone(),
            Box::new(|_: &str| drop(podrun_launcher::close_streams())),
        );
        let follower = Follower {
            objects,
            mirror: Some(mirror),
            bundle: None,
            on_detach: Some(on_detach),
            is_detached: true,
            detaches_early: true,
        };
        follower.run(&signals).map(Some)
    };
    if let Some(Parting::Left(error)) = follow().map_err(|error: io::Error| Error::new(error))? {
        console::warn(format!("job {id} cannot be reached: {}", error.cause));
    }
    Ok(())
}
