//! Runs the user's `kubectl`.

use std::ffi::OsString;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, path};

use podrun_console::Error;
use podrun_process::child::{self, CapturedOutput};
use podrun_process::{ExitReason, memory_file};
use podrun_protocol::pods::PodOptions;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A cluster and a namespace. They stay the job's, whatever the user switches to later.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Kubectl {
    config: Option<OsString>,
    context: Option<String>,
    pub namespace: Option<String>,
}

impl Kubectl {
    /// Returns a manifest as `json` or `yaml`, and asks no cluster.
    pub fn convert(purpose: &str, manifest: &[u8], format: &str) -> Result<Vec<u8>, Error> {
        let unchanged = ["patch", "--local", "--type=merge", "--patch={}", "--filename=-"];
        Self::local().run(purpose, &[&unchanged[..], &["--output", format]].concat(), manifest)
    }

    fn local() -> Self {
        let absolute = |list: OsString| {
            env::join_paths(env::split_paths(&list).filter_map(|one| path::absolute(one).ok())).ok()
        };
        Self { config: env::var_os("KUBECONFIG").and_then(absolute), ..Self::default() }
    }

    pub fn of_user(options: &PodOptions) -> Result<Self, Error> {
        let (context, namespace) = (options.context.clone(), options.namespace.clone());
        let given = Self { context, namespace, ..Self::local() };
        let config = match given.json("read its config", &["config", "view", "--minify"], None) {
            Ok(mut all) => all.pop().unwrap_or_default(),
            // Inside a pod, kubectl has a service account and no context.
            Err(_) if given.context.is_none() && given.namespace.is_some() => return Ok(given),
            Err(error) => {
                return Err(Error::usage(format!(
                    "{}; choose a cluster with `kubectl config use-context`",
                    error.cause
                )));
            }
        };
        let text = |value: &Value| value.as_str().map(String::from);
        let usual = text(&config["contexts"][0]["context"]["namespace"]).or(Some("default".into()));
        Ok(Self {
            context: text(&config["current-context"]),
            namespace: given.namespace.clone().or(usual),
            ..given
        })
    }

    fn command(&self, arguments: &[&str], errors: &CapturedOutput) -> io::Result<Command> {
        let mut command = Command::new("kubectl");
        command.env_remove("KUBECONFIG").envs(self.config.iter().map(|list| ("KUBECONFIG", list)));
        command.args(self.context.iter().map(|name| format!("--context={name}")));
        command.args(self.namespace.iter().map(|name| format!("--namespace={name}")));
        // A user's kuberc could make `delete` ask, or give a command other defaults.
        command.env("KUBERC", "off").args(arguments).stderr(errors.writer()?);
        Ok(command)
    }

    /// Returns its stdout. `purpose` completes "kubectl cannot".
    pub fn run(&self, purpose: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>, Error> {
        let errors = CapturedOutput::new().map_err(cannot_run)?;
        let call = || {
            let (mut stdin, mut stdout) =
                (memory_file::create("podrun-in")?, memory_file::create("podrun-out")?);
            stdin.write_all(input).and_then(|()| stdin.rewind())?;
            let mut command = self.command(arguments, &errors)?;
            command.stdin(stdin).stdout(stdout.try_clone()?);
            let (mut kubectl, mut output) =
                (child::spawn(command, Some(Signal::KILL))?, Vec::new());
            let status = child::wait(&mut kubectl, TIMEOUT);
            child::kill(&mut kubectl);
            stdout.rewind().and_then(|()| stdout.read_to_end(&mut output)).map(|_| (status, output))
        };
        match call().map_err(cannot_run)? {
            (Some(ExitReason::Code(0)), output) => Ok(output),
            (Some(_), _) => Err(failure(purpose, &errors)),
            (None, _) => Err(Error::new(format!(
                "kubectl cannot {purpose}: it got no answer in {TIMEOUT:?}"
            ))),
        }
    }

    /// Returns the objects that it prints. `input` is given to it as a file.
    pub fn json(
        &self,
        purpose: &str,
        arguments: &[&str],
        input: Option<&Value>,
    ) -> Result<Vec<Value>, Error> {
        let file = input.map(|_| "--filename=-");
        let arguments: Vec<_> =
            arguments.iter().copied().chain(file).chain(["--output=json"]).collect();
        let output = self.run(
            purpose,
            &arguments,
            input.map(Value::to_string).unwrap_or_default().as_bytes(),
        )?;
        let mut objects = Vec::new();
        for value in serde_json::Deserializer::from_slice(&output).into_iter::<Value>() {
            let value = value
                .map_err(|error| Error::new(format!("kubectl has printed no JSON: {error}")))?;
            objects.extend(value["items"].as_array().cloned().unwrap_or_else(|| vec![value]));
        }
        Ok(objects)
    }

    /// Starts it with a stream to its stdin and stdout. It ends with the calling thread.
    pub fn spawn(
        &self,
        arguments: &[&str],
        errors: &CapturedOutput,
    ) -> io::Result<(Child, UnixStream)> {
        let ((ours, theirs), mut command) = (UnixStream::pair()?, self.command(arguments, errors)?);
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        Ok((child::spawn(command, Some(Signal::KILL))?, ours))
    }
}

pub(crate) fn cannot_run(error: io::Error) -> Error {
    Error::new(match error.kind() {
        io::ErrorKind::NotFound => {
            "kubectl is not installed; install it, and put it in PATH".into()
        }
        _ => format!("cannot run kubectl: {error}"),
    })
}

pub(crate) fn failure(purpose: &str, errors: &CapturedOutput) -> Error {
    // Its log lines, such as `E0131 12:00:00.000000`, only repeat the last line.
    let is_log = |line: &String| line.get(1..5).is_some_and(|day| day.parse::<u16>().is_ok());
    let lines: Vec<_> = errors.lines().into_iter().filter(|line| !is_log(line)).collect();
    let said = lines.join(" ");
    let said = said.trim_start_matches("error: ").trim_end_matches('.');
    Error::new(format!(
        "kubectl cannot {purpose}: {}",
        if said.is_empty() { "it said nothing" } else { said }
    ))
}
