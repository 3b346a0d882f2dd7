//! The thread that moves a step's gradients between hosts while the backward pass goes on.
//!
//! It never waits for anyone. Waiting, with its reports and interruptions, is left to `finish`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::crossing::Crossing;
use crate::element::Float;
use crate::error::Result;

/// The sockets' buffers keep a link of some tens of Gbit/s busy for this long.
const NAP: Duration = Duration::from_micros(500);

pub(super) struct Courier<T> {
    errand: Arc<Errand<T>>,
    /// Set by the first `wake`. Without a thread, `finish` does all.
    thread: OnceLock<Option<JoinHandle<Result<()>>>>,
}

struct Errand<T> {
    crossing: Mutex<Crossing<T>>,
    is_recalled: AtomicBool,
}

impl<T: Float> Errand<T> {
    fn run(&self) -> Result<()> {
        let mut crossing = self.crossing.lock().unwrap_or_else(PoisonError::into_inner);
        while !self.is_recalled.load(Acquire) {
            if !crossing.advance()? {
                thread::park_timeout(NAP);
            }
        }
        Ok(())
    }
}

impl<T: Float> Courier<T> {
    pub fn new(crossing: Crossing<T>) -> Self {
        let errand = Errand { crossing: Mutex::new(crossing), is_recalled: AtomicBool::new(false) };
        Self { errand: Arc::new(errand), thread: OnceLock::new() }
    }

    /// Called when there is something to send, and no sooner, so that accumulation has its core.
    pub fn wake(&self) {
        self.thread.get_or_init(|| {
            let errand = Arc::clone(&self.errand);
            self.errand
                .crossing
                .lock()
                .ok()
                .filter(|crossing| crossing.is_worth_a_thread())
                .map(drop)?;
            thread::Builder::new().name("podrun-courier".into()).spawn(move || errand.run()).ok()
        });
    }

    /// Ends the thread, and does the rest on this one.
    pub fn complete(mut self) -> Result<()> {
        self.recall().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        self.errand.crossing.lock().unwrap_or_else(PoisonError::into_inner).complete()
    }
}

impl<T> Courier<T> {
    fn recall(&mut self) -> thread::Result<Result<()>> {
        let Some(thread) = self.thread.take().flatten() else { return Ok(Ok(())) };
        self.errand.is_recalled.store(true, Release);
        thread.thread().unpark();
        thread.join()
    }
}

impl<T> Drop for Courier<T> {
    fn drop(&mut self) {
        // The step has failed already.
        let _ = self.recall();
    }
}
