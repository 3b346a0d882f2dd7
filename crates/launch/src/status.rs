//! The view of a live job, and the socket at which its launcher gives that to its own user.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::own_socket::{self, is_ours};
use crate::sample::Sample;
use crate::stall::{self, Report};

/// To read the stacks of many instances for the first time takes some seconds.
const PATIENCE: Duration = Duration::from_secs(30);

/// A live job.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct View {
    /// Those that run.
    pub instances: Vec<InstanceView>,
    /// The lines of a stall report: who does what, and where.
    pub report: Vec<String>,
}

/// A running instance. Rates are over the last five to ten seconds.
#[derive(Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct InstanceView {
    pub instance: usize,
    /// `None` in a job on one host.
    pub host: Option<String>,
    pub pid: i32,
    pub step: Option<u64>,
    pub steps_per_sec: Option<f64>,
    pub cpu_percent: f64,
    pub memory_bytes: u64,
    pub activity: String,
    pub stack: Vec<String>,
}

impl View {
    /// `before` is from `time` earlier. It is empty for the job's start.
    pub(crate) fn new(before: &[Sample], now: &[Sample], time: Duration) -> Self {
        let view = |sample: &Sample| {
            let before = sample.find_in(before);
            let cpu = sample.cpu.saturating_sub(before.map_or(Duration::ZERO, |one| one.cpu));
            let earlier = before.and_then(|one| one.standing.clone()).unwrap_or_default();
            let speed = sample.standing.as_ref().map(|standing| {
                let time = standing.elapsed.saturating_sub(earlier.elapsed).as_secs_f64();
                standing.steps_made.saturating_sub(earlier.steps_made) as f64 / time.max(1e-3)
            });
            let main = sample.stacks.iter().flatten().next();
            InstanceView {
                instance: sample.instance.0,
                host: sample.host.clone(),
                pid: sample.pid,
                step: sample.standing.as_ref().map(|standing| standing.step),
                steps_per_sec: speed,
                cpu_percent: 100.0 * cpu.as_secs_f64() / time.as_secs_f64().max(1e-3),
                memory_bytes: sample.memory_bytes,
                activity: stall::activity(before, sample, time),
                stack: main.map(|stack| stack.frames.clone()).unwrap_or_default(),
            }
        };
        let report = Report::new(before, now, time, &[]).details;
        Self { instances: now.iter().map(view).collect(), report }
    }

    /// Asks the launcher that listens at `socket`.
    pub fn fetch(socket: &str) -> io::Result<Self> {
        let mut stream = own_socket::connect(socket)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer)?;
        postcard::from_bytes(&answer).map_err(|_| io::Error::other("it gave no answer"))
    }

    /// On a thread of its own, since an asker may not read.
    pub(crate) fn send(&self, askers: Vec<UnixStream>) {
        let answer = postcard::to_stdvec(self).unwrap_or_default();
        let _ = thread::Builder::new().spawn(move || {
            for mut asker in askers {
                let _ =
                    asker.set_write_timeout(Some(PATIENCE)).and_then(|()| asker.write_all(&answer));
            }
        });
    }
}

/// Returns the socket's name. Nothing is read from an asker: to connect is to ask.
pub(crate) fn listen(on_ask: impl Fn(UnixStream) + Send + 'static) -> io::Result<String> {
    let (listener, name) = own_socket::listen("status")?;
    let serve = move || listener.incoming().map_while(Result::ok).filter(is_ours).for_each(on_ask);
    thread::Builder::new().spawn(serve).map(|_| name)
}
