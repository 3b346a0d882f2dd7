//! What the client, the launcher's pod and the hosts' pods send each other.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::time::{Duration, SystemTime};

use podrun_console::Error;
use podrun_launcher::doctor::Check;
use podrun_launcher::profile::ProfileRequest;
use podrun_launcher::resize::ResizeRequest;
use podrun_launcher::{Hosts, JobView, Limits, OutputOptions, Progress};
use podrun_layout::Request;
use podrun_net::message;
use podrun_protocol::Program;
use podrun_protocol::pods::PodQuestion;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The socket in the launcher's pod at which `podrun internal attach` calls.
pub(crate) const CLIENTS: &str = "podrun-pod-clients";
/// A job that is not detached saves and ends once it has not heard of its client for this long.
pub(crate) const CLIENT_TIMEOUT: Duration = Duration::from_secs(300);
/// Each side of a stream sends something at least this often.
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(1);
/// A stream that is silent for this long is opened anew.
pub(crate) const SILENCE_TIMEOUT: Duration = Duration::from_secs(20);
/// Starts the last line of the launcher's pod, which holds its [`Ending`].
pub(crate) const ENDING_PREFIX: &str = "\n::podrun-ending::";

/// What to run. It never stands in an object of Kubernetes, which would expand and show it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Order {
    /// `None` asks for the checks of `podrun doctor`.
    pub job: Option<JobOrder>,
    pub hosts: Hosts,
    /// The launcher's own.
    pub variables: Vec<(OsString, OsString)>,
    pub is_detached: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobOrder {
    pub name: Option<String>,
    pub program: Program,
    pub request: Request,
    pub uses_gpus: bool,
    pub output: OutputOptions,
    pub limits: Limits,
    pub warnings: Option<Vec<String>>,
}

/// An order, and the tar archive of its working directory. Every pod holds one.
pub(crate) struct Bundle {
    pub order: Order,
    pub files: Vec<u8>,
}

impl Bundle {
    /// The archive follows the message, since it may be over the limit of one.
    pub fn send(&self, mut stream: impl Write) -> io::Result<()> {
        message::send(&mut stream, &(&self.order, self.files.len()))?;
        stream.write_all(&self.files)
    }

    pub fn receive(mut stream: impl Read) -> io::Result<Self> {
        let ((order, len), mut files) = (message::receive::<(_, u64)>(&mut stream)?, Vec::new());
        if (stream.take(len).read_to_end(&mut files)? as u64) < len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self { order, files })
    }
}

/// What a launcher's pod leaves to the next. The hosts' pods keep it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct HandOver {
    /// It grows with each change.
    pub serial: u64,
    pub progress: Option<Progress>,
    /// When the job's first attempt began.
    pub started: Option<SystemTime>,
    /// The run record, as JSON.
    pub record: Option<String>,
}

/// From the launcher's pod to a host's, which has begun by sending an `Option<HandOver>`. That is
/// `None` if it has no bundle. Each is answered with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Control {
    /// The host's bundle comes before the answer.
    GiveBundle,
    /// A bundle follows.
    TakeBundle(HandOver),
    Keep(HandOver),
    Ping,
    End,
}

/// The first message to the launcher's pod, which has begun by sending its version.
#[derive(Serialize, Deserialize)]
pub(crate) enum Hello {
    /// [`ToPod`] and [`FromPod`] follow, after a [`Welcome`].
    Follow(Position),
    /// Answered with a [`Status`].
    Status,
    /// Answered with `()`.
    Stop,
    /// Answered as by the launcher.
    Resize(ResizeRequest),
    /// Answered as by the launcher.
    Profile(ProfileRequest),
    /// From the launcher, which gets its `(Order, HandOver)`, and then sends [`FromLauncher`].
    Launcher,
}

/// The streams of bytes that a follower gets, each at the index of its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Channel {
    Stdout,
    Stderr,
    Log,
}

impl Channel {
    pub const ALL: [Self; 3] = [Self::Stdout, Self::Stderr, Self::Log];
}

/// How far a follower has got.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The id of the launcher's pod whose bytes `offsets` count.
    pub pod: u64,
    pub offsets: [u64; 3],
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub pod: u64,
    pub has_bundle: bool,
}

/// All that a follower wants. It is sent again and again, so a broken stream loses none of it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Wishes {
    pub position: Position,
    /// The signals for the launcher, by a number that grows.
    pub signals: BTreeMap<u64, i32>,
    /// For stdout and stderr, whether their reader is gone.
    pub is_closed: [bool; 2],
    /// The next chunk of stdin, with its number. An empty one is the end.
    pub stdin: Option<(u64, ByteBuf)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum ToPod {
    /// A bundle follows. Without a hand-over, this is the job's start.
    TakeBundle(Option<HandOver>),
    Wishes(Wishes),
    Answer(PodQuestion, Option<Error>),
    /// The follower has the ending.
    Collected,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromPod {
    /// The bytes, and the offset of their end.
    Bytes(Channel, ByteBuf, u64),
    /// The chunk with this number is written.
    StdinWritten(u64),
    Files(RecordFiles),
    /// The pod has the bundle, and says whether the instances are being started.
    Alive {
        has_started: bool,
    },
    Question(PodQuestion),
    /// The pod is ending, and the job is to go on in the next.
    Leaving(HandOver),
    Ended(Ending),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum FromLauncher {
    Progress(Box<Progress>),
    Ended(Outcome),
}

/// A job has no checks.
pub(crate) type Outcome = Result<Vec<Check>, Error>;

/// The text of a run record's files. `None` stands for one that is missing, or has not changed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RecordFiles {
    pub record: Option<String>,
    pub metrics: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub outcome: Outcome,
    pub files: RecordFiles,
    /// The end of each channel.
    pub position: Position,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Status {
    pub record: Option<String>,
    pub view: JobView,
}
