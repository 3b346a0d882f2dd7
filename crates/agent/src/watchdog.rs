//! The agent's parent on another host than the launcher's: starts it, relays messages, cleans up.
//!
//! That host thus has two subreapers too, each of which kills all below it if the other dies. The
//! watchdog also ends the job's part there when the link drops, or the heartbeats stop.
//! Programs that use our checkpoints first save, and under a scheduler any other gets SIGTERM.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use podrun_console::{self as console, Error};
use podrun_net::message;
use podrun_process::signals::Signals;
use podrun_process::{child, subreaper};
use podrun_protocol::handshake::{Callback, Login, VERSION, greeting};
use podrun_protocol::{AgentCommand, AgentEvent, HEARTBEAT, Link};
use rustix::process::{Pid, Signal, kill_process};

/// The time that the agent has to clean up by itself, after its instances have saved.
const AGENT_GRACE: Duration = Duration::from_secs(1);
/// The time that the launcher has to be reached, and to send the login.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

enum Event {
    /// A message has come from the launcher, which may now be silent for this long.
    Lease(Duration),
    LauncherSilent,
    LauncherGone,
    AgentFinished,
    AgentGone,
    Signal(i32),
}

/// Runs this process as a watchdog whose link to the launcher is its stdin and stdout.
pub fn serve_on_stdio() -> io::Result<()> {
    let signals = Signals::capture(&[])?;
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    stdout.write_all(greeting().as_bytes())?;
    run(io::stdin(), &Link::over(stdout), signals)
}

/// Runs this process as a watchdog that connects to the launcher, as its [`Callback`] says.
pub fn serve_by_callback() -> io::Result<()> {
    let signals = Signals::capture(&[])?;
    let Callback { key, addresses, host_variable, fix } =
        serde_json::from_str(&env::var(Callback::VARIABLE).unwrap_or_default())?;
    let host = env::var(host_variable).unwrap_or_default();
    let secure = podrun_net::connect_to_any(&addresses, &key, LOGIN_TIMEOUT).map_err(|errors| {
        let tried = podrun_net::describe_errors(&addresses, &errors);
        io::Error::other(format!("host {host} cannot reach the launcher ({tried}); {fix}"))
    })?;
    let (link, reader) = Link::encrypted(secure)?;
    link.send(&(VERSION, host))?;
    run(reader, &link, signals)
}

fn run(commands: impl Read + Send + 'static, launcher: &Link, signals: Signals) -> io::Result<()> {
    rustix::thread::set_name(c"podrun-watchdog")?;
    subreaper::adopt_orphans()?;
    let (login, mut commands) = read_in_time(commands, |commands| message::receive(commands))?;
    let login: Login = login?;
    let Login { host_timeout: timeout, grace_alone, mut time_to_save, .. } = login;
    let command = match agent_command(login) {
        Ok(command) => command,
        Err(error) => {
            launcher.send(&AgentEvent::Finished { failure: Some(error), survivors: Vec::new() })?;
            return read_in_time(commands, |commands| io::copy(commands, &mut io::sink()))
                .map(drop);
        }
    };
    let (mut process, stream) = child::spawn_on_socket(command)?;
    let (agent, (sender, events)) = (Link::new(&stream)?, mpsc::channel());
    let (to_agent, input) = (agent.clone(), relay_stdin(process.stdin.take(), launcher.clone())?);
    let (for_commands, for_agent, to_launcher) = (sender.clone(), sender.clone(), launcher.clone());
    thread::Builder::new()
        .spawn(move || relay_commands(&mut commands, &to_agent, &input, &for_commands, timeout))?;
    thread::Builder::new()
        .spawn(move || relay_events(BufReader::new(stream), &to_launcher, &for_agent))?;
    thread::Builder::new().spawn(move || {
        while signals.next().is_ok_and(|(signal, _)| sender.send(Event::Signal(signal)).is_ok()) {}
    })?;

    let ending = watch(&events, &process, timeout);
    if let (Event::LauncherGone, Some(grace)) = (&ending, grace_alone) {
        stop_alone(&events, &process, &agent, grace);
        time_to_save = Duration::ZERO;
    }
    agent.close();
    // Someone may have suspended it.
    let _ = kill_process(Pid::from_child(&process), Signal::CONT);
    child::wait(&mut process, time_to_save + AGENT_GRACE);
    let status = child::kill(&mut process);
    subreaper::kill_all(&[]);
    match ending {
        Event::AgentGone => launcher.send(&AgentEvent::AgentDied(status))?,
        Event::AgentFinished => {}
        Event::LauncherSilent => {
            // The launcher quotes this, if it wakes up or the network comes back.
            let time = humantime::format_duration(timeout);
            console::print(&format!(
                "it heard nothing of the launcher for {time} (--host-timeout)\n"
            ));
            return Ok(());
        }
        _ => return Ok(()),
    }
    // Closing a socket with an unread ping resets it, which would drop our last message.
    while !matches!(events.recv_timeout(timeout), Ok(Event::LauncherGone) | Err(_)) {}
    Ok(())
}

/// Reads with a timeout, on a thread, since a pipe has none. Also gives the stream back.
fn read_in_time<R: Send + 'static, T: Send + 'static>(
    mut commands: R,
    read: fn(&mut R) -> T,
) -> io::Result<(T, R)> {
    let (sender, result) = mpsc::channel();
    thread::Builder::new().spawn(move || drop(sender.send((read(&mut commands), commands))))?;
    result.recv_timeout(LOGIN_TIMEOUT).map_err(io::Error::other)
}

/// Returns when the agent or the launcher has ended.
fn watch(events: &Receiver<Event>, agent: &Child, mut lease: Duration) -> Event {
    let signal = |signal| _ = kill_process(Pid::from_child(agent), signal);
    loop {
        match events.recv_timeout(lease).unwrap_or(Event::LauncherSilent) {
            Event::Lease(renewed) => {
                lease = renewed;
                // Someone may have suspended the agent, and nobody else would continue it.
                signal(Signal::CONT);
            }
            Event::Signal(number) => Signal::from_named_raw(number).into_iter().for_each(signal),
            ending => return ending,
        }
    }
}

/// Has the instances save and stop with no launcher. Returns when they have, or after `grace`.
fn stop_alone(events: &Receiver<Event>, process: &Child, agent: &Link, grace: Duration) {
    let start = Instant::now();
    let _ = kill_process(Pid::from_child(process), Signal::CONT);
    let _ = agent.send(&AgentCommand::StopAlone);
    while let Some(left) = grace.checked_sub(start.elapsed()) {
        match events.recv_timeout(left.min(HEARTBEAT)) {
            Ok(Event::AgentFinished | Event::AgentGone) => return,
            _ => _ = agent.send(&AgentCommand::Ping),
        }
    }
}

fn agent_command(
    Login { directory, needs_directory, variables, defaults, .. }: Login,
) -> Result<Command, Error> {
    let mut command = child::internal_command("agent");
    match env::set_current_dir(&directory) {
        Ok(()) => _ = command.env("PWD", &directory),
        Err(error) if needs_directory => {
            let fix = "add --sync, or start in a directory that all hosts have";
            return Err(Error::usage(format!("cannot enter {directory:?}: {error}; {fix}")));
        }
        Err(_) => {}
    }
    for (name, mut value) in variables {
        // The programs that this host's login finds stay within reach.
        if let Some(own) = env::var_os(&name).filter(|own| name == "PATH" && *own != value) {
            value.extend([":".into(), own]);
        }
        command.env(name, value);
    }
    command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));
    command.env_remove(Callback::VARIABLE).stdin(Stdio::piped());
    Ok(command)
}

fn relay_commands(
    mut commands: impl Read,
    agent: &Link,
    input: &Sender<Vec<u8>>,
    events: &Sender<Event>,
    timeout: Duration,
) {
    let mut lease = timeout;
    while let Ok(command) = message::receive(&mut commands) {
        lease = match command {
            // The launcher is about to be suspended too.
            AgentCommand::Signal(libc::SIGSTOP) => Duration::MAX,
            AgentCommand::Signal(libc::SIGCONT) => timeout,
            _ => lease,
        };
        let _ = events.send(Event::Lease(lease));
        match command {
            AgentCommand::Stdin(chunk) => _ = input.send(chunk),
            other => _ = agent.send(&other),
        }
    }
    let _ = events.send(Event::LauncherGone);
}

/// Relays whole messages, so that the launcher never gets half of one from a dying agent.
/// It reads on when the launcher is gone, or the agent would block.
fn relay_events(mut agent: impl Read, launcher: &Link, events: &Sender<Event>) {
    let mut is_heard = true;
    while let Ok(event) = message::receive::<AgentEvent>(&mut agent) {
        if is_heard && launcher.send(&event).is_err() {
            is_heard = false;
            let _ = events.send(Event::LauncherGone);
        }
        if matches!(event, AgentEvent::Finished { .. }) {
            let _ = events.send(Event::AgentFinished);
            return;
        }
    }
    let _ = events.send(Event::AgentGone);
}

/// Writes the launcher's stdin to the agent's, which instance 0 inherits. An empty chunk ends it.
fn relay_stdin(stdin: Option<ChildStdin>, launcher: Link) -> io::Result<Sender<Vec<u8>>> {
    let (mut stdin, (sender, chunks)) = (stdin.expect("it is piped"), mpsc::channel::<Vec<u8>>());
    thread::Builder::new().spawn(move || {
        let mut chunks = chunks.iter().take_while(|chunk| !chunk.is_empty());
        chunks.try_for_each(|chunk| {
            stdin.write_all(&chunk).and_then(|()| launcher.send(&AgentEvent::StdinWritten))
        })
    })?;
    Ok(sender)
}
