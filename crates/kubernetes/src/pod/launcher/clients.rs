//! Serves the user's commands, each of which comes through `kubectl exec`.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podrun_console::Error;
use podrun_launcher::JobView;
use podrun_launcher::profile::{self, ProfilePart, ProfileRequest};
use podrun_launcher::resize::ResizeRequest;
use podrun_net::message;
use podrun_process::signals::SUSPENDING;
use podrun_protocol::handshake::VERSION;
use podrun_protocol::pods::PodQuestion;

use super::state::{Pod, State};
use super::{child, files};
use crate::in_background;
use crate::messages::{
    Bundle, Channel, FromPod, Hello, PING_INTERVAL, Position, RecordFiles, Status, ToPod, Welcome,
    Wishes,
};

const CHUNK_BYTES: usize = 256 << 10;
/// The kubelet takes some seconds to report a container's end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const FILES_INTERVAL: Duration = Duration::from_secs(2);

pub(super) fn serve(pod: &Arc<Pod>, stream: &UnixStream) -> io::Result<()> {
    message::send(stream, &VERSION)?;
    match message::receive(stream)? {
        Hello::Follow(position) => serve_follower(pod, stream, position),
        Hello::Status => message::send(stream, &status(pod)),
        Hello::Stop => {
            pod.change(|state| state.stop(libc::SIGTERM));
            message::send(stream, &())
        }
        Hello::Resize(request) => message::send(stream, &resize(pod, &request)),
        Hello::Profile(request) => pass_profile_on(pod, &request, stream),
        Hello::Launcher => child::listen_to(pod, stream),
    }
}

/// Passes the launcher's question on to the follower, if there is one.
pub(super) fn answer_question(pod: &Arc<Pod>, stream: &UnixStream) -> io::Result<()> {
    let question: PodQuestion = message::receive(stream)?;
    pod.change(|state| state.follower.questions.insert(question.clone(), None));
    let is_settled = |State { follower, .. }: &State| {
        follower.stream.is_none() || !matches!(follower.questions.get(&question), Some(None))
    };
    let answer = pod.wait_until(ANSWER_TIMEOUT, is_settled).follower.questions.remove(&question);
    message::send(stream, &answer.flatten().flatten())
}

fn status(pod: &Pod) -> Status {
    let socket = files::record(pod).and_then(|record| record.socket);
    let view = socket.and_then(|socket| JobView::fetch(&socket).ok()).unwrap_or_default();
    // The launcher has saved its record before it has answered.
    Status { view, record: files::record_text(pod) }
}

fn resize(pod: &Pod, request: &ResizeRequest) -> Result<String, Error> {
    pod.change(|state| state.wanted_hosts = request.hosts.as_ref().map_or(0, Vec::len));
    let socket = files::record(pod).and_then(|record| record.resize_socket);
    let answer = socket.and_then(|socket| request.send(&socket).ok());
    pod.change(|state| state.wanted_hosts = 0);
    let why = "the job was not resized: it is starting or ending; try again once it trains";
    answer.unwrap_or_else(|| Err(Error::new(why)))
}

fn pass_profile_on(pod: &Pod, request: &ProfileRequest, mut stream: &UnixStream) -> io::Result<()> {
    let socket = files::record(pod).and_then(|record| record.profile_socket);
    if let Some(mut answer) = socket.and_then(|socket| request.send(&socket).ok()) {
        io::copy(&mut answer, &mut stream)?;
    }
    // A client that has had its whole answer does not read this.
    message::send(stream, &ProfilePart::Err(profile::untimely()))
}

fn serve_follower(pod: &Arc<Pod>, stream: &UnixStream, position: Position) -> io::Result<()> {
    let number = podrun_net::random_id()?;
    let (kept, writer, shared) = (stream.try_clone()?, stream.try_clone()?, Arc::clone(pod));
    let has_bundle = pod.change(|state| {
        // After an outage of the API server, this end of the old stream may still be open.
        let old = state.follower.stream.replace((number, kept));
        old.map(|(_, old)| old.shutdown(Shutdown::Both));
        state.bundle.is_some()
    });
    let offsets = if position.pod == pod.id { position.offsets } else { [0; 3] };
    let result = message::send(stream, &Welcome { pod: pod.id, has_bundle })
        .and_then(|()| in_background(move || send_all(&shared, &writer, offsets)))
        .and_then(|()| receive_all(pod, stream));
    let _ = stream.shutdown(Shutdown::Both);
    pod.change(|state| state.follower.stream.take_if(|(own, _)| *own == number));
    result
}

fn receive_all(pod: &Pod, stream: &UnixStream) -> io::Result<()> {
    loop {
        match message::receive(stream)? {
            ToPod::TakeBundle(hand_over) => {
                let bundle = Arc::new(Bundle::receive(stream)?);
                pod.change(|state| {
                    state.bundle.get_or_insert(bundle);
                    state.may_launch = true;
                    state.take_newer(hand_over);
                });
            }
            ToPod::Wishes(wishes) => pod.change(|state| grant(pod, state, wishes)),
            ToPod::Answer(question, answer) => pod.change(|state| {
                state.follower.questions.entry(question).and_modify(|open| *open = Some(answer));
            }),
            ToPod::Collected => pod.change(|state| state.follower.has_collected = true),
        }
    }
}

fn grant(pod: &Pod, state: &mut State, Wishes { position, signals, is_closed, stdin }: Wishes) {
    // The log is kept, since a later follower may have less of it.
    for at in [Channel::Stdout as usize, Channel::Stderr as usize] {
        state.spools[at].drop_before(if position.pod == pod.id { position.offsets[at] } else { 0 });
    }
    for (&number, &signal) in signals.range(state.follower.last_signal + 1..) {
        (state.follower.last_signal, state.follower.is_suspended) =
            (number, SUSPENDING.contains(&signal));
        state.signal(signal);
    }
    let follower = &mut state.follower;
    (follower.last_contact, follower.is_closed) = (Some(Instant::now()), is_closed);
    if let (Some(sender), Some((number, chunk))) = (&follower.stdin, stdin)
        && number > follower.stdin_taken
    {
        follower.stdin_taken = number;
        drop(sender.send((number, chunk)));
    }
}

/// What one follower has been sent.
#[derive(Default)]
struct Sent {
    offsets: [u64; 3],
    stdin_written: u64,
    has_started: bool,
    questions: Vec<PodQuestion>,
    files: RecordFiles,
}

impl Sent {
    /// Returns the next thing that the follower lacks, but for the record's files.
    fn next(&self, state: &State) -> Option<FromPod> {
        let follower = &state.follower;
        let is_new =
            |(one, answer): &(&_, &Option<_>)| answer.is_none() && !self.questions.contains(one);
        if let Some((question, _)) = follower.questions.iter().find(is_new) {
            return Some(FromPod::Question(question.clone()));
        } else if follower.stdin_written != self.stdin_written {
            return Some(FromPod::StdinWritten(follower.stdin_written));
        }
        // A flood on stdout must not keep the others waiting.
        let left = |&channel: &Channel| {
            state.spools[channel as usize].end().saturating_sub(self.offsets[channel as usize])
        };
        if let Some(channel) = Channel::ALL.into_iter().filter(|it| left(it) > 0).min_by_key(left) {
            let (bytes, end) =
                state.spools[channel as usize].read(self.offsets[channel as usize], CHUNK_BYTES);
            return Some(FromPod::Bytes(channel, bytes.into(), end));
        }
        (state.has_started != self.has_started).then_some(FromPod::Alive { has_started: true })
    }

    fn note(&mut self, message: &FromPod) {
        match message {
            FromPod::Bytes(channel, _, end) => self.offsets[*channel as usize] = *end,
            FromPod::StdinWritten(number) => self.stdin_written = *number,
            FromPod::Alive { has_started } => self.has_started = *has_started,
            FromPod::Question(question) => self.questions.push(question.clone()),
            _ => {}
        }
    }

    fn changed_files(&mut self, pod: &Pod) -> FromPod {
        let before = std::mem::replace(&mut self.files, files::read(pod));
        let changed = |now: &Option<String>, before| now.clone().filter(|_| *now != before);
        let RecordFiles { record, metrics } = &self.files;
        FromPod::Files(RecordFiles {
            record: changed(record, before.record),
            metrics: changed(metrics, before.metrics),
        })
    }
}

fn send_all(pod: &Pod, stream: &UnixStream, offsets: [u64; 3]) -> io::Result<()> {
    let (mut sent, mut files_due) = (Sent { offsets, ..Sent::default() }, Instant::now());
    loop {
        let has_news =
            |state: &State| state.follower.last_message.is_some() || sent.next(state).is_some();
        let state = pod.wait_until(PING_INTERVAL, has_news);
        sent.questions.retain(|one| matches!(state.follower.questions.get(one), Some(None)));
        let (next, last) = (sent.next(&state), state.follower.last_message.clone());
        let alive =
            state.bundle.is_some().then_some(FromPod::Alive { has_started: sent.has_started });
        drop(state);
        if files_due <= Instant::now() || matches!(next, Some(FromPod::Alive { .. })) {
            files_due = Instant::now() + FILES_INTERVAL;
            message::send(stream, &sent.changed_files(pod))?;
        }
        if let (None, Some(last)) = (&next, last) {
            return message::send(stream, &*last);
        }
        if let Some(message) = next.or(alive) {
            sent.note(&message);
            message::send(stream, &message)?;
        }
    }
}
