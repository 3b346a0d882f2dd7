//! What `podrun status` shows of a live job, and the socket at which the launcher serves that.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use podrun_process::user_socket;
use podrun_protocol::Sample;
use podrun_record::TimeSplit;
use serde::{Deserialize, Serialize};

use super::pace;
use super::stall::report::{StallReport, activity};

/// Reading the stacks of many instances for the first time takes some seconds.
const TIMEOUT: Duration = Duration::from_secs(30);

/// A live job.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct JobView {
    /// The running instances.
    pub instances: Vec<InstanceView>,
    /// The lines of a stall report: who does what, and where.
    pub report: Vec<String>,
    /// Where their time has gone, in the last five to ten seconds.
    pub times: TimeSplit,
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

impl JobView {
    /// `before` was sampled `time` earlier. It is empty at the job's start.
    pub(crate) fn new(before: &[Sample], now: &[Sample], time: Duration) -> Self {
        let view = |sample: &Sample| {
            let before = sample.find_in(before);
            let cpu = sample.cpu.saturating_sub(before.map_or(Duration::ZERO, |one| one.cpu));
            let earlier = before.and_then(|one| one.status.clone()).unwrap_or_default();
            let speed = sample.status.as_ref().map(|status| {
                let time = status.elapsed.saturating_sub(earlier.elapsed).as_secs_f64();
                status.steps_made.saturating_sub(earlier.steps_made) as f64 / time.max(1e-3)
            });
            let main = sample.stacks.iter().flatten().next();
            InstanceView {
                instance: sample.instance.0,
                host: sample.host.clone(),
                pid: sample.pid,
                step: sample.status.as_ref().map(|status| status.step),
                steps_per_sec: speed,
                cpu_percent: 100.0 * cpu.as_secs_f64() / time.as_secs_f64().max(1e-3),
                memory_bytes: sample.memory_bytes,
                activity: activity(before, sample, time),
                stack: main.map(|stack| stack.frames.clone()).unwrap_or_default(),
            }
        };
        let report = StallReport::new(before, now, time, &[]).details;
        Self { instances: now.iter().map(view).collect(), report, times: pace::split(before, now) }
    }

    /// Asks the launcher that listens at `socket`.
    pub fn fetch(socket: &str) -> io::Result<Self> {
        let mut stream = user_socket::connect(socket)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer)?;
        postcard::from_bytes(&answer).map_err(|_| io::Error::other("it gave no answer"))
    }

    /// Sends it on a thread of its own, since a client may not read.
    pub(crate) fn send(&self, clients: Vec<UnixStream>) {
        let answer = postcard::to_stdvec(self).unwrap_or_default();
        let _ = thread::Builder::new().spawn(move || {
            for mut client in clients {
                let _ = client.set_write_timeout(Some(TIMEOUT)).and(client.write_all(&answer));
            }
        });
    }
}

/// Returns the socket's name. Nothing is read from a client: each connection is one request.
pub(crate) fn listen(on_request: impl Fn(UnixStream) + Send + 'static) -> io::Result<String> {
    user_socket::serve("status", move |stream| {
        on_request(stream);
        Ok(())
    })
}
