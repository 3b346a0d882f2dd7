//! The launcher itself, as a child of its pod's first process: how it is started, and what it runs.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use podrun_console::Error;
use podrun_launcher::{DeviceAccess, JobSpec, Resources, doctor};
use podrun_layout::Layout;
use podrun_net::message;
use podrun_process::{child, user_socket};
use podrun_protocol::Link;
use serde_bytes::ByteBuf;

use super::files;
use super::state::{Pod, SPOOL_BYTES, State};
use crate::in_background;
use crate::messages::{CLIENTS, Channel, FromLauncher, HandOver, Hello, JobOrder, Order, Outcome};

const CHUNK_BYTES: usize = 64 << 10;

pub(super) struct Launcher {
    pub process: Child,
    /// These end once all its output is in the spools.
    pub readers: Vec<JoinHandle<()>>,
}

pub(super) fn spawn(pod: &Arc<Pod>, order: &Order) -> io::Result<Launcher> {
    let mut command = child::internal_command("pod-launcher");
    command.envs(order.variables.iter().cloned()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.stdin(if order.is_detached { Stdio::null() } else { Stdio::piped() });
    let mut process = child::spawn(command, None)?;
    if let Some(stdin) = process.stdin.take() {
        let ((sender, chunks), shared) = (mpsc::channel(), Arc::clone(pod));
        pod.change(|state| state.follower.stdin = Some(sender));
        in_background(move || write_stdin(&shared, stdin, &chunks))?;
    }
    let reader = |pipe: Box<dyn Read + Send>, channel| {
        let pod = Arc::clone(pod);
        thread::Builder::new().spawn(move || read_output(&pod, pipe, channel))
    };
    let readers = vec![
        reader(Box::new(process.stdout.take().expect("it is piped")), Channel::Stdout)?,
        reader(Box::new(process.stderr.take().expect("it is piped")), Channel::Stderr)?,
    ];
    Ok(Launcher { process, readers })
}

fn write_stdin(
    pod: &Pod,
    mut stdin: ChildStdin,
    chunks: &Receiver<(u64, ByteBuf)>,
) -> io::Result<()> {
    chunks.iter().take_while(|(_, chunk)| !chunk.is_empty()).try_for_each(|(number, chunk)| {
        stdin.write_all(&chunk).map(|()| pod.change(|state| state.follower.stdin_written = number))
    })
}

/// The launcher learns of a slow reader, or of one that is gone, as it would on the user's machine.
fn read_output(pod: &Pod, mut pipe: impl Read, channel: Channel) {
    let (mut chunk, at) = (vec![0; CHUNK_BYTES], channel as usize);
    let has_room =
        |state: &State| state.spools[at].len() < SPOOL_BYTES || !state.waits_for_follower();
    while let Ok(len @ 1..) = pipe.read(&mut chunk) {
        if pod.wait_until(Duration::MAX, has_room).follower.is_closed[at] {
            return;
        }
        pod.change(|state| state.push(channel, &chunk[..len]));
    }
}

/// The first process's side of the launcher's stream.
pub(super) fn listen_to(pod: &Pod, stream: &UnixStream) -> io::Result<()> {
    let (bundle, hand_over) = pod.change(|state| (state.bundle.clone(), state.hand_over.clone()));
    message::send(stream, &(&bundle.ok_or(io::ErrorKind::NotFound)?.order, hand_over))?;
    loop {
        match message::receive(stream)? {
            FromLauncher::Progress(progress) => {
                let record = files::record_text(pod);
                pod.change(|State { hand_over, has_started, .. }| {
                    let (serial, progress) = (hand_over.serial + 1, Some(*progress));
                    let started = hand_over.started.or(Some(SystemTime::now()));
                    (*hand_over, *has_started) =
                        (HandOver { serial, progress, started, record }, true);
                });
            }
            FromLauncher::Ended(outcome) => {
                pod.change(|state| _ = state.outcome.get_or_insert(outcome));
                return message::send(stream, &());
            }
        }
    }
}

/// Runs this process as the launcher.
pub fn serve_launcher() -> io::Result<()> {
    let stream = user_socket::connect(CLIENTS)?;
    message::receive::<String>(&stream).and_then(|_| message::send(&stream, &Hello::Launcher))?;
    let ((order, hand_over), link) = (message::receive(&stream)?, Link::new(&stream)?);
    link.send(&FromLauncher::Ended(run(order, hand_over, link.clone())))?;
    // Our exit is then never seen before the outcome.
    message::receive(&stream)
}

fn run(Order { job, hosts, .. }: Order, hand_over: HandOver, link: Link) -> Outcome {
    let Some(JobOrder { name, program, request, uses_gpus, output, mut limits, warnings }) = job
    else {
        return doctor::examine(&hosts);
    };
    let spent = hand_over.started.and_then(|time| time.elapsed().ok()).unwrap_or_default();
    limits.time = limits.time.map(|time| time.saturating_sub(spent));
    let first_shown = output.shown.iter().map(|some| *some.start()).max();
    let check_layout = move |layout: &Layout| match first_shown {
        Some(first) if first >= layout.shape.num_instances => Err(Error::usage(format!(
            "--output-from names instance {first}, which the job lacks; choose a lower one"
        ))),
        _ => Ok(()),
    };
    let tell = move |progress: &_| {
        drop(link.send(&FromLauncher::Progress(Box::new(Clone::clone(progress)))))
    };
    let spec = JobSpec {
        name,
        program,
        resources: Resources { request, hosts, uses_gpus, access: DeviceAccess::default() },
        output,
        limits,
        warnings,
        check_layout: Box::new(check_layout),
        is_recorded: true,
        is_detached: false,
        earlier: hand_over.progress,
        on_progress: Some(Box::new(tell)),
    };
    podrun_launcher::launch(spec).result.map(|()| Vec::new())
}
