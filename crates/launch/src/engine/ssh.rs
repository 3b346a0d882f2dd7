//! Starts a keeper through the system's `ssh`, after copying podrun there if the host lacks it.
//!
//! The link is ssh's own stdin and stdout, so it works through jump hosts, and ssh encrypts it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use podrun_net::message;
use rustix::process::Signal;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::agents::{Heard, Messenger};
use crate::link::Link;
use crate::protocol::{VERSION, check_version};
use crate::tool::{self, Transcript};

/// Starts each of our lines. What a shell's start-up files print comes before.
const MARK: &str = "::podrun::";
const LOGIN_PATIENCE: Duration = Duration::from_secs(30);
const MAX_NOISE_BYTES: u64 = 1 << 20;

/// `ssh` with the user's own config, but for what would ask questions or change the stream.
pub(crate) const OPTIONS: [&str; 7] = [
    "-T",
    "-oBatchMode=yes",
    // A shared connection is used if there is one. Were ours to become one, it would end with us.
    "-oControlMaster=no",
    "-oRemoteCommand=none",
    "-oClearAllForwardings=yes",
    "-oForwardX11=no",
    "-oLogLevel=ERROR",
];

fn ourselves() -> io::Result<File> {
    File::open("/proc/self/exe")
}

/// The name under which hosts keep this build.
fn build_name() -> io::Result<&'static str> {
    static NAME: OnceLock<String> = OnceLock::new();
    if let Some(name) = NAME.get() {
        return Ok(name);
    }
    let hash = blake3::Hasher::new().update_reader(ourselves()?)?.finalize();
    Ok(NAME.get_or_init(|| format!("podrun-{}", &hash.to_hex()[..24])))
}

/// One line without `'`, `\` or `!`, so that any login shell hands it to `sh` as it is.
///
/// Where our copy cannot run, as on another kind of processor, the host's own podrun does.
fn script(role: &str, name: &str, len: u64) -> String {
    let lines = [
        "umask 077",
        "d=${XDG_CACHE_HOME:-$HOME/.cache}/podrun/bin",
        r#"mkdir -p "$d" 2>/dev/null && [ -w "$d" ] || { d=${TMPDIR:-/tmp}/podrun-$(id -u)"#,
        r#"[ -h "$d" ] && exit 1; mkdir -p "$d" && [ -O "$d" ] || exit; }"#,
        &format!("f=$d/{name}"),
        r#"[ -x "$f" ] || { t=$(mktemp "$d/podrun-XXXXXX") || exit"#,
        &format!("echo; echo {MARK}copy"),
        &format!(
            r#"head -c {len} >"$t" && [ $(wc -c <"$t") = {len} ] && chmod +x "$t" && mv "$t" "$f" || {{ rm "$t"; exit 1; }}"#
        ),
        r#"find "$d" -name "podrun-*" -mtime +30 -delete 2>/dev/null; }"#,
        r#""$f" --version >/dev/null || f=podrun"#,
    ];
    format!(r#"exec sh -c 'u=$(umask); {}; umask $u; exec "$f" internal {role}'"#, lines.join("; "))
}

/// Runs `podrun internal ROLE` on `host`. The stream is its stdin and stdout.
fn spawn(host: &str, role: &str, transcript: &Transcript) -> io::Result<(Child, UnixStream)> {
    let script = script(role, build_name()?, ourselves()?.metadata()?.len());
    let (stream, theirs) = UnixStream::pair()?;
    let mut command = Command::new("ssh");
    // The user's config must not give a silent host up before our own timeout does.
    command.args(OPTIONS).args(["-oServerAliveInterval=0", "--", host, &script]);
    // A jump host's ssh does not get our options, and would ask in a window.
    command.env("SSH_ASKPASS_REQUIRE", "never").stderr(transcript.pen()?);
    command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
    let child = tool::spawn(command, Some(Signal::KILL)).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            io::Error::other("ssh is not installed; install OpenSSH's client")
        }
        _ => error,
    })?;
    Ok((child, stream))
}

pub(crate) fn start(
    host: &str,
    transcript: &Transcript,
    messenger: Messenger,
) -> io::Result<Child> {
    let (child, stream) = spawn(host, "ssh-keeper", transcript)?;
    thread::Builder::new().spawn(move || {
        let mut reader = BufReader::new(stream);
        match link(&mut reader, &messenger) {
            Ok(link) => messenger.relay(link, reader),
            Err(error) => messenger.tell(Heard::Gone(match error.kind() {
                io::ErrorKind::Other => Some(error.to_string()),
                io::ErrorKind::WouldBlock => Some(format!(
                    "no answer in {LOGIN_PATIENCE:?}; check that it is up, and that its shell's \
                     start-up files ask nothing"
                )),
                _ => None,
            })),
        }
    })?;
    Ok(child)
}

fn link(reader: &mut BufReader<UnixStream>, messenger: &Messenger) -> io::Result<Link> {
    log_in(reader, LOGIN_PATIENCE, || messenger.tell(Heard::Progress))?;
    reader.get_ref().set_read_timeout(None)?;
    reader.get_ref().set_write_timeout(None)?;
    Link::new(reader.get_ref())
}

fn log_in(
    reader: &mut BufReader<UnixStream>,
    patience: Duration,
    progress: impl Fn(),
) -> io::Result<()> {
    reader.get_ref().set_read_timeout(Some(patience))?;
    reader.get_ref().set_write_timeout(Some(patience))?;
    let mut word = next_word(reader)?;
    if word == "copy" {
        let file = ourselves()?;
        while io::copy(&mut (&file).take(1 << 20), reader.get_mut())? > 0 {
            progress();
        }
        word = next_word(reader)?;
    }
    check_version(&word).map_err(io::Error::other)
}

/// The first words of a role that `ssh` has started.
pub(crate) fn greeting() -> String {
    format!("\n{MARK}{VERSION}\n")
}

/// Has `podrun internal ROLE` on `host` answer one question, by [`answer_over_ssh`].
pub fn ask_over_ssh<T: DeserializeOwned>(
    host: &str,
    role: &str,
    question: &impl Serialize,
    patience: Duration,
) -> Result<T, String> {
    let transcript = Transcript::new().map_err(|error| error.to_string())?;
    let (mut child, stream) = spawn(host, role, &transcript).map_err(|error| error.to_string())?;
    let mut reader = BufReader::new(stream);
    let answer = log_in(&mut reader, patience, || ())
        .and_then(|()| message::send(reader.get_ref(), question))
        .and_then(|()| message::receive(&mut reader));
    tool::end(&mut child);
    answer.map_err(|error| match error.kind() {
        io::ErrorKind::Other => error.to_string(),
        io::ErrorKind::WouldBlock => {
            format!(
                "no answer within {}; check that it is up",
                humantime::format_duration(patience)
            )
        }
        _ => explain(host, &transcript.lines()),
    })
}

/// The other end of [`ask_over_ssh`].
pub fn answer_over_ssh<Q: DeserializeOwned, T: Serialize>(
    answer: impl FnOnce(Q) -> T,
) -> io::Result<()> {
    io::stdout().write_all(greeting().as_bytes())?;
    message::send(io::stdout(), &answer(message::receive(io::stdin())?))?;
    io::stdout().flush()
}

/// What follows the next mark.
fn next_word(reader: &mut impl BufRead) -> io::Result<String> {
    let mut noise = reader.take(MAX_NOISE_BYTES);
    for line in (&mut noise).split(b'\n') {
        if let Some(word) = line?.strip_prefix(MARK.as_bytes()) {
            return Ok(String::from_utf8_lossy(word).into_owned());
        }
    }
    Err(match noise.limit() {
        0 => io::Error::other("its shell's start-up files print over 1 MiB; quieten them"),
        _ => io::ErrorKind::UnexpectedEof.into(),
    })
}

/// Why a login has failed, from ssh's last lines, and the fix.
pub(crate) fn explain(host: &str, lines: &[String]) -> String {
    let fix =
        known_fix(host, lines).unwrap_or_else(|| format!("check that `ssh {host} true` works"));
    format!("{}; {fix}", lines.last().map_or("ssh said nothing", |line| line.trim_end_matches('.')))
}

pub(crate) fn known_fix(host: &str, lines: &[String]) -> Option<String> {
    let fixes = [
        (
            "HOST IDENTIFICATION HAS CHANGED",
            format!("find out why, and then run `ssh-keygen -R {host}`"),
        ),
        (
            "Offending ",
            format!("its key has changed: find out why, and then run `ssh-keygen -R {host}`"),
        ),
        ("Host key verification failed", format!("run `ssh {host}` once, and check its key")),
        (
            "Permission denied (",
            "podrun cannot answer a prompt, so add --copy-key, or run `ssh-add`".into(),
        ),
        ("Could not resolve hostname", "check the name, or add it to ~/.ssh/config".into()),
        ("connect to host", "check that it is up, and that sshd runs there".into()),
        ("podrun: not found", "this podrun cannot run there, so install one on that host".into()),
    ];
    let mut known = fixes.into_iter();
    Some(known.find(|(sign, _)| lines.iter().any(|line| line.contains(sign)))?.1)
}
