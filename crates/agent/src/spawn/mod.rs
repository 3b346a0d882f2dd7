//! Starts an instance: bound to its cores, in its own process group, with its output piped.
#![allow(unsafe_code, reason = "runs a few system calls between fork and exec")]

pub(crate) mod cgroups;
mod delegation;
pub(crate) mod environment;
mod fork;
pub(crate) mod starter;

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_ulong};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, io, iter};

use podrun_console::Error;
use podrun_layout::{Instance, Placement};
use podrun_process::signals;
use podrun_protocol::{Assignment, Program};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{CpuSet, sched_setaffinity};

use self::fork::Forks;

/// The open files that the agent needs beyond two pipes for each instance.
const SPARE_FILES: u64 = 32;

pub(crate) struct Spawner {
    pub path: PathBuf,
    /// The user's limit on open files, which instances get back. Ours is raised.
    open_files: Rlimit,
    binds_memory: bool,
    arguments: Vec<CString>,
    /// The agent's own variables, by name.
    inherited: Vec<(OsString, CString)>,
    forks: Forks,
}

impl Spawner {
    /// Refuses a job that this host cannot start.
    pub fn new(assignment: &Assignment) -> Result<Self, Error> {
        let path = assignment.program.locate()?;
        let open_files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files });
        let instances = assignment.host.instances.len();
        let needed = 2 * instances as u64 + SPARE_FILES;
        if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|&limit| limit < needed) {
            let cause = format!(
                "{instances} instances need {needed} open files, and the hard limit is {limit}; \
                 raise it (`ulimit -Hn`), or run fewer instances with more replicas each"
            );
            return Err(Error::usage(cause));
        }
        let (program, binds_memory) = (&assignment.program, assignment.host.binds_memory);
        let ready = || {
            let words = iter::once(&program.name).chain(&program.arguments);
            let arguments = words.map(c_string).collect::<io::Result<_>>()?;
            let (inherited, forks) = (env_entries(env::vars_os())?, Forks::new()?);
            Ok(Self { path, open_files, binds_memory, arguments, inherited, forks })
        };
        ready().map_err(|error| not_started(program, &error))
    }

    /// Returns whether all instances run their program within `timeout`.
    pub fn have_all_execed(&mut self, timeout: Duration) -> io::Result<bool> {
        self.forks.have_all_execed(timeout)
    }

    /// Lets more instances be started after that wait.
    pub fn renew(&mut self) -> io::Result<()> {
        Forks::new().map(|forks| self.forks = forks)
    }

    /// Returns the process, and the pipes from its stdout and stderr.
    pub fn start(
        &self,
        placement: &Placement,
        variables: Vec<(OsString, OsString)>,
        directory: &Option<PathBuf>,
        cgroup: Option<File>,
    ) -> io::Result<(Pid, [OwnedFd; 2])> {
        let mut cores = CpuSet::new();
        placement.cores.iter().for_each(|&core| cores.set(core));
        let (agent, nodes) =
            (process::getpid(), self.binds_memory.then(|| mask(&placement.numa_nodes)));
        let path = match directory {
            Some(_) => c_string(std::path::absolute(&self.path)?)?,
            None => c_string(&self.path)?,
        };
        let directory = directory.as_ref().map(c_string).transpose()?;
        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        let stdin =
            (placement.instance != Instance(0)).then(|| File::open("/dev/null")).transpose()?;
        let prepare = || {
            process::setpgid(None, None)?;
            // This kills the instance if the launcher and the agent are killed together.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(agent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            stdin.iter().try_for_each(dup2_stdin)?;
            dup2_stdout(&stdout_end).and(dup2_stderr(&stderr_end))?;
            directory.as_deref().map_or(Ok(()), process::chdir)?;
            if let Some(procs) = &cgroup {
                rustix::io::write(procs, b"0")?;
            }
            if let Some(nodes) = &nodes {
                bind_memory(nodes);
            }
            signals::unblock_all();
            setrlimit(Resource::Nofile, self.open_files)?;
            Ok(sched_setaffinity(None, &cores)?)
        };

        let own: BTreeMap<_, _> = env_entries(variables)?.into_iter().collect();
        let inherited = self.inherited.iter().filter(|(name, _)| !own.contains_key(name));
        let variables = inherited.map(|(_, one)| one).chain(own.values()).map(CString::as_c_str);
        let arguments = self.arguments.iter().map(CString::as_c_str);
        // SAFETY: `prepare` only makes system calls: it takes no lock and allocates nothing.
        let pid = unsafe { self.forks.start(&path, arguments, variables, prepare)? };
        Ok((pid, [stdout.into(), stderr.into()]))
    }
}

/// Explains an error of [`Spawner::start`], or of the exec that follows it.
pub(crate) fn not_started(program: &Program, error: &io::Error) -> Error {
    let fix = match error.raw_os_error() {
        Some(libc::EAGAIN | libc::ENOMEM) => "raise `ulimit -u`, or run fewer instances",
        Some(libc::E2BIG) => "shorten its arguments and environment",
        _ => "check that it is a program for this system",
    };
    program.cannot_run(format_args!("{error}; {fix}"))
}

fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

/// Returns each name with its `NAME=VALUE`.
fn env_entries(
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> io::Result<Vec<(OsString, CString)>> {
    let joined = |(name, value): (OsString, OsString)| {
        let whole = CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?;
        Ok((name, whole))
    };
    variables.into_iter().map(joined).collect()
}

fn mask(numbers: &[usize]) -> Vec<c_ulong> {
    const BITS: usize = c_ulong::BITS as usize;
    let mut words = vec![0; numbers.iter().max().map_or(0, |last| last / BITS) + 1];
    numbers.iter().for_each(|number| words[number / BITS] |= 1 << (number % BITS));
    words
}

/// A container may forbid this call. Memory then comes from the nearest NUMA node that has some.
fn bind_memory(nodes: &[c_ulong]) {
    // The kernel takes one bit fewer than it is told.
    let bits = nodes.len() * c_ulong::BITS as usize + 1;
    // SAFETY: it only reads `nodes`, and no more than that holds.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), bits) };
}
