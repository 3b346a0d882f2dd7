//! Copies to other hosts the user's public key, the working directory or the virtual environment.

use std::env;
use std::ffi::OsStr;
use std::io::{self, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use podrun_console::Error;
use podrun_process::child::CapturedOutput;
use podrun_protocol::Program;
use podrun_protocol::handshake::working_directory;

use crate::errors::{explain, known_fix};
use crate::session::OPTIONS;

/// The folder, in a copied directory, that keeps the files which each copy has replaced.
const REPLACED: &str = ".podrun-replaced";
const COPIES_AT_ONCE: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

fn cannot_run(tool: &str, error: &io::Error) -> Error {
    Error::new(format!("cannot run {tool}: {error}; install it"))
}

/// Runs `ssh-copy-id` for each host in turn. It asks for a password where it has no key yet.
pub fn copy_key<'a>(hosts: impl Iterator<Item = &'a str>) -> Result<(), Error> {
    for host in hosts {
        let mut login = Command::new("ssh");
        login.args(ssh_options()).args(["--", host, "true"]).stdin(Stdio::null());
        if login.output().is_ok_and(|output| output.status.success()) {
            continue;
        }
        // Host names are validated, so none can pass for an option.
        let mut copy = Command::new("ssh-copy-id");
        let copied = copy.arg(host).stdin(Stdio::null()).stdout(io::stderr()).status();
        if !copied.map_err(|error| cannot_run("ssh-copy-id", &error))?.success() {
            let fix = "run it from a terminal, and if you have no key, run `ssh-keygen` first";
            return Err(Error::new(format!("ssh-copy-id has failed for host {host}; {fix}")));
        }
    }
    Ok(())
}

fn ssh_options() -> Vec<String> {
    let timeout = format!("-oConnectTimeout={}", CONNECT_TIMEOUT.as_secs());
    OPTIONS.into_iter().map(Into::into).chain([timeout, "-oServerAliveInterval=5".into()]).collect()
}

/// A directory to copy.
pub struct FileTree {
    root: PathBuf,
    /// The files to copy, each ended by a NUL. `None` copies all.
    files: Option<Vec<u8>>,
}

impl FileTree {
    /// Returns the working directory, without `.git` and what git would ignore.
    pub fn working_directory() -> Result<Self, Error> {
        let root = working_directory()?;
        let real = root.canonicalize().unwrap_or_else(|_| root.clone());
        let home = env::home_dir().and_then(|home| home.canonicalize().ok());
        if home.is_some_and(|home| home.starts_with(&real)) {
            return Err(Error::usage(format!(
                "--sync would copy all of {root:?}, with your keys; start in the project's own \
                 directory"
            )));
        }
        let mut walk = ignore::WalkBuilder::new(&real);
        walk.hidden(false).ignore(false).require_git(false);
        walk.filter_entry(|entry| {
            ![".git", REPLACED].iter().any(|name| entry.file_name() == *name)
        });
        let mut files = Vec::new();
        // The first entry is the directory itself, of which rsync would take every file.
        for entry in walk.build().skip(1) {
            let entry = entry.map_err(|error| {
                Error::usage(format!("--sync cannot read {error}; add it to .gitignore"))
            })?;
            let path =
                Path::new(".").join(entry.path().strip_prefix(&real).unwrap_or(entry.path()));
            files.extend([path.as_os_str().as_bytes(), b"\0"].concat());
        }
        Ok(Self { root, files: Some(files) })
    }

    /// Returns the active virtual environment, or else that of the first `python` in `PATH`.
    pub fn virtual_environment() -> Result<Self, Error> {
        let variable = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let in_path = || {
            let python = Program::tool("python", None).locate().ok()?;
            Some(python.parent()?.parent()?.to_owned()).filter(|it| it.join("pyvenv.cfg").exists())
        };
        let root = variable("VIRTUAL_ENV").or(variable("CONDA_PREFIX")).or_else(in_path);
        let root = root.and_then(|it| std::path::absolute(it).ok()).filter(|it| it.is_dir());
        let missing = || Error::usage("--sync-venv finds no virtual environment; activate one");
        Ok(Self { root: root.ok_or_else(missing)?, files: None })
    }

    /// Returns the paths in a [`working_directory`](Self::working_directory), relative to it.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let all = self.files.iter().flat_map(|files| files.split(|&byte| byte == 0));
        all.filter(|path| !path.is_empty()).map(|path| Path::new(OsStr::from_bytes(path)))
    }

    /// Copies it to the same path on each host. Nothing there is deleted, and replaced files are
    /// kept.
    pub fn copy_to(&self, hosts: &[&str]) -> Result<(), Error> {
        let not_text = || format!("cannot copy {:?}, which is not UTF-8; rename it", self.root);
        let root = self.root.to_str().ok_or_else(not_text).map_err(Error::usage)?;
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(':', "");
        for some in hosts.chunks(COPIES_AT_ONCE) {
            let start = |host: &&str| {
                let output = CapturedOutput::new()?;
                Ok((self.rsync(root, host, &time, &output)?.spawn()?, output))
            };
            let started: Vec<io::Result<_>> = some.iter().map(start).collect();
            // All copies are waited for before the first failure is reported.
            let wait = |(mut child, output): (Child, _)| Ok((child.wait()?, output));
            let ended: Vec<_> = started.into_iter().map(|one| one.and_then(wait)).collect();
            for (host, ended) in some.iter().zip(ended) {
                let (status, output) = ended.map_err(|error| cannot_run("rsync", &error))?;
                // Exit code 24 means that a file has vanished here in the meantime.
                if !matches!(status.code(), Some(0 | 24)) {
                    return Err(self.failure(host, &output));
                }
            }
        }
        Ok(())
    }

    fn rsync(
        &self,
        root: &str,
        host: &str,
        time: &str,
        output: &CapturedOutput,
    ) -> io::Result<Command> {
        let mut command = Command::new("rsync");
        command.args(["--links", "--perms", "--times", "--omit-dir-times", "--timeout=120"]);
        command.args(["--backup", &format!("--backup-dir={REPLACED}/{time}")]);
        command.arg(format!("--rsh=ssh {}", ssh_options().join(" ")));
        // The path thus passes through one shell, and through none of rsync's own quoting.
        command
            .arg(format!("--rsync-path=mkdir -p {0} && cd {0} && rsync", shell_words::quote(root)));
        if let Some(files) = &self.files {
            let mut list = podrun_process::memory_file::create("podrun-files")?;
            list.write_all(files).and_then(|()| list.rewind())?;
            // Sizes and times would miss an edit within a second of the last.
            command.args(["--files-from=-", "--from0", "--checksum"]).stdin(list);
        } else {
            command.args(["--recursive", "--exclude", REPLACED]).stdin(Stdio::null());
        }
        let (user, name) = host
            .rsplit_once('@')
            .map_or((String::new(), host), |(user, name)| (format!("{user}@"), name));
        let target =
            if name.contains(':') { format!("{user}[{name}]:.") } else { format!("{host}:.") };
        command.args(["--", &format!("{root}/"), &target]).env("SSH_ASKPASS_REQUIRE", "never");
        command.stdout(output.writer()?).stderr(output.writer()?);
        Ok(command)
    }

    fn failure(&self, host: &str, output: &CapturedOutput) -> Error {
        let mut lines = output.lines();
        let has = |sign: &str| lines.iter().any(|line| line.contains(sign));
        let why = if has("is your shell clean") {
            "its shell's start-up files print something; make them silent where the shell is not \
             interactive"
                .into()
        } else if has("rsync: command not found") || has("rsync: not found") {
            "it has no rsync; install it".into()
        } else if has("(code 255)") || known_fix(host, &lines).is_some() {
            lines.retain(|line| !line.starts_with("rsync"));
            explain(host, &lines)
        } else {
            "rsync has failed; check that you may write there".into()
        };
        let cause = format!("cannot copy {:?} to host {host}: {why}", self.root);
        Error { details: output.quoted("rsync"), ..Error::new(cause) }
    }
}
