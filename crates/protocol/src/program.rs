//! The program that a job runs, and why it could not be started.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use podrun_cache::Cache;
use podrun_console::Error;
use podrun_layout::Instance;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A command line, byte for byte.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// A path, or a name to look up in `PATH`.
    pub name: OsString,
    pub arguments: Vec<OsString>,
    /// Variables that the user gave. They beat podrun's own, and later ones beat earlier ones.
    pub variables: Vec<(OsString, OsString)>,
    /// Variables for single instances. They beat those for all.
    pub own_variables: Vec<(Instance, OsString, OsString)>,
    /// The compile cache.
    pub cache: Option<Cache>,
    /// Whether the program is podrun itself, wherever each host has that.
    pub is_podrun: bool,
    /// Whether to hide the launcher from the program, which is told only its GPUs and its memory.
    pub is_alone: bool,
}

/// What the user has said to Open MPI.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MpiOptions {
    /// Arguments of `mpirun` for the whole job.
    pub global: Vec<OsString>,
    /// Arguments for every rank.
    pub local: Vec<OsString>,
    /// Arguments for single ranks.
    pub own: Vec<(Instance, Vec<OsString>)>,
    /// Whether `mpirun` may refuse to run as root.
    pub minds_root: bool,
    /// Whether instances get `OMPI_COMM_WORLD_RANK` and its like even if they are not MPI ranks.
    pub is_imitated: bool,
}

impl MpiOptions {
    /// Returns all the arguments, for any rank.
    pub fn arguments(&self) -> impl Iterator<Item = &OsString> {
        self.global.iter().chain(&self.local).chain(self.own.iter().flat_map(|(_, words)| words))
    }
}

impl Program {
    /// Returns the program `name`, to be looked up in the `PATH` of `program`'s instances.
    pub fn tool(name: &str, program: Option<&Self>) -> Self {
        let variables = program.map(|program| program.variables.clone()).unwrap_or_default();
        Self { name: name.into(), variables, ..Self::default() }
    }

    /// Returns the command line for a record, which shows our own programs without `internal`.
    pub fn words(&self) -> Vec<OsString> {
        [std::slice::from_ref(&self.name), &self.arguments[usize::from(self.is_podrun)..]].concat()
    }

    /// podrun's own programs read no files, so they run on a host that lacks ours.
    pub fn needs_directory(&self) -> bool {
        !self.is_podrun
            || self.arguments.iter().any(|word| word.as_bytes().starts_with(b"--checkpoint-dir"))
    }

    /// Returns the value of `name` for the instances, where podrun does not set it.
    pub fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.variables.iter().rfind(|(given, _)| given == name);
        given.map(|(_, value)| value.clone()).or_else(|| env::var_os(name))
    }

    /// Finds the file as a shell would, and checks that it can run on this host.
    pub fn locate(&self) -> Result<PathBuf, Error> {
        if self.is_podrun {
            // The link in /proc still works after an upgrade, but would name the process `exe`.
            let file = env::current_exe().ok().filter(|file| file.exists());
            return Ok(file.unwrap_or("/proc/self/exe".into()));
        }
        let name = Path::new(&self.name);
        let has = |byte| self.name.as_bytes().contains(&byte);
        let is_path = has(b'/');
        let found =
            if is_path { name.exists().then(|| name.to_owned()) } else { self.search(name) };
        let Some(path) = found else {
            let fix = match (is_path, name.is_file()) {
                (false, true) => format!("write {}", Self::way_to_run(&Path::new(".").join(name))),
                _ if has(b' ') => {
                    "give it and its arguments as separate words, without quotes".into()
                }
                _ if has(b'=') => "to set a variable, write -x NAME=VALUE".into(),
                (true, _) => "check the path".to_owned(),
                (false, false) => "check its spelling, and PATH".to_owned(),
            };
            return Err(Error::with_code(NOT_FOUND, format!("program {name:?} not found; {fix}")));
        };
        match self.why_not_runnable(&path) {
            Some(why) => Err(self.cannot_run(why)),
            None => Ok(path),
        }
    }

    pub fn cannot_run(&self, why: impl std::fmt::Display) -> Error {
        Error::with_code(NOT_EXECUTABLE, format!("cannot run {:?}: {why}", self.name))
    }

    /// Returns the first executable file of that name in `PATH`, or else the first file.
    fn search(&self, name: &Path) -> Option<PathBuf> {
        let list = self.variable("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        let files = env::split_paths(&list).map(|folder| Path::new(".").join(folder).join(name));
        let files: Vec<_> = files.filter(|file| file.is_file()).collect();
        files.iter().find(|file| is_executable(file)).or(files.first()).cloned()
    }

    fn why_not_runnable(&self, path: &Path) -> Option<String> {
        if !path.is_file() {
            return Some("it is not a file; name a program".into());
        }
        if !is_executable(path) {
            return Some(format!("it is not executable; write {}", Self::way_to_run(path)));
        }
        // The kernel reads no more than this of a `#!` line.
        let mut head = Vec::new();
        File::open(path).ok()?.take(256).read_to_end(&mut head).ok()?;
        let first_line = head.split(|&byte| byte == b'\n').next()?;
        if first_line.starts_with(b"\xef\xbb\xbf#!") {
            return Some(
                "a byte-order mark hides its #! line; save it as UTF-8 without one".into(),
            );
        }
        if head.contains(&0) && !head.starts_with(b"\x7fELF") && !head.starts_with(b"#!") {
            return Some("it is neither a Linux program nor a script; name one".into());
        }
        let Some(command) = first_line.strip_prefix(b"#!") else {
            // Without a `#!` line, the C library would hand the file to sh.
            let fix = || format!("it has no #! line; write {}", Self::way_to_run(path));
            return is_python(path).then(fix);
        };
        if command.ends_with(b"\r") {
            return Some("its #! line ends in CRLF; save it with Unix line ends (dos2unix)".into());
        }
        let words = command.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        self.missing_interpreter(words.map(|word| Path::new(OsStr::from_bytes(word)))).map(|name| {
            format!("its #! line names {name:?}, which is missing; install it, or mend the line")
        })
    }

    fn missing_interpreter<'a>(
        &self,
        mut words: impl Iterator<Item = &'a Path>,
    ) -> Option<&'a Path> {
        let interpreter = words.next()?;
        if !interpreter.exists() {
            return Some(interpreter);
        }
        let is_plain = |word: &&Path| {
            let bytes = word.as_os_str().as_bytes();
            !bytes.starts_with(b"-") && !bytes.contains(&b'=')
        };
        let looked_up = words.next().filter(is_plain).filter(|_| interpreter.ends_with("env"));
        looked_up.filter(|name| self.search(name).is_none())
    }

    fn way_to_run(path: &Path) -> String {
        let shown = path.to_string_lossy().escape_debug().to_string();
        if is_python(path) {
            format!("`python {shown}`")
        } else if is_executable(path) {
            format!("`{shown}`")
        } else {
            format!("its interpreter before it, or run `chmod +x {shown}`")
        }
    }
}

fn is_executable(path: &Path) -> bool {
    access(path, Access::EXEC_OK).is_ok()
}

fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}
