//! Runs a job on Kubernetes, with no operator.
//!
//! ```text
//! user's machine               launcher's pod                  each host's pod
//! client -- kubectl exec --    first process -- control ----   first process
//!                                launcher ----- link -------     watchdog, agent, instances
//! ```
//!
//! Only the `client` uses the API server. The launcher is the usual one, and runs in a `pod`, so the
//! job needs neither the API server nor the user's machine. `docs/architecture.md` says more.

mod client;
mod messages;
mod pod;

pub use client::commands::RemoteJob;
pub use client::follow::serve_follower;
pub use client::guard::serve_guard;
pub use client::start::{examine, launch, manifests};
pub use pod::attach::serve_attach;
pub use pod::host::serve_host_pod;
pub use pod::launcher::child::serve_launcher;
pub use pod::launcher::serve_launcher_pod;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{io, thread};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on a thread for which nobody waits.
fn in_background<T>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(|| drop(work())).map(drop)
}
