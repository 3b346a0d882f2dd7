//! Starts an instance: bound to its cores, in its own process group, with its output piped.
#![allow(unsafe_code, reason = "runs a few system calls between fork and exec")]

use std::ffi::{OsString, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use podrun_layout::{Instance, Placement};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::protocol::Assignment;
use crate::{Outcome, Program, signals};

/// Beyond two pipes per instance: the agent's own descriptors, and segments on their way.
const SPARE_FILES: u64 = 32;

pub(super) struct Spawner<'a> {
    program: &'a Program,
    pub path: PathBuf,
    /// The user's limit on open files, which instances get back. Ours is raised.
    open_files: Rlimit,
    binds_memory: bool,
}

impl<'a> Spawner<'a> {
    /// Refuses a job that this host cannot start.
    pub fn new(assignment: &'a Assignment) -> Result<Self, Outcome> {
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
            return Err(Outcome::failure(2, cause));
        }
        Ok(Self {
            program: &assignment.program,
            path,
            open_files,
            binds_memory: assignment.host.binds_memory,
        })
    }

    /// Returns the process, and the pipes from its stdout and stderr.
    pub fn start(
        &self,
        placement: &Placement,
        variables: Vec<(OsString, OsString)>,
        directory: &Option<PathBuf>,
        cgroup: Option<File>,
    ) -> Result<(Pid, [OwnedFd; 2]), Outcome> {
        self.try_start(placement, variables, directory, cgroup).map_err(|error| {
            let fix = match error.raw_os_error() {
                Some(libc::EAGAIN | libc::ENOMEM) => "raise `ulimit -u`, or run fewer instances",
                Some(libc::E2BIG) => "shorten its arguments and environment",
                _ => "check that it is a program for this system",
            };
            self.program.cannot_run(format_args!("{error}; {fix}"))
        })
    }

    fn try_start(
        &self,
        placement: &Placement,
        variables: Vec<(OsString, OsString)>,
        directory: &Option<PathBuf>,
        cgroup: Option<File>,
    ) -> io::Result<(Pid, [OwnedFd; 2])> {
        let mut cores = CpuSet::new();
        placement.cores.iter().for_each(|&core| cores.set(core));
        let (agent, open_files) = (process::getpid(), self.open_files);
        let nodes = self.binds_memory.then(|| mask(&placement.numa_nodes));
        let prepare = move || {
            // For the day that the launcher and the agent are killed together.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(agent) {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if let Some(door) = &cgroup {
                rustix::io::write(door, b"0")?;
            }
            if let Some(nodes) = &nodes {
                bind_memory(nodes);
            }
            signals::unblock_all();
            setrlimit(Resource::Nofile, open_files)?;
            Ok(sched_setaffinity(None, &cores)?)
        };

        let ((stdout, stdout_end), (stderr, stderr_end)) = (io::pipe()?, io::pipe()?);
        let stdin =
            if placement.instance == Instance(0) { Stdio::inherit() } else { Stdio::null() };
        let mut command = match directory {
            Some(_) => Command::new(std::path::absolute(&self.path)?),
            None => Command::new(&self.path),
        };
        directory.iter().for_each(|directory| _ = command.current_dir(directory));
        command.arg0(&self.program.name).args(&self.program.arguments).envs(variables);
        command.stdin(stdin).stdout(stdout_end).stderr(stderr_end).process_group(0);
        // SAFETY: `prepare` only makes system calls: it takes no lock and allocates nothing.
        unsafe { command.pre_exec(prepare) };
        Ok((Pid::from_child(&command.spawn()?), [stdout.into(), stderr.into()]))
    }
}

fn mask(numbers: &[usize]) -> Vec<c_ulong> {
    const BITS: usize = c_ulong::BITS as usize;
    let mut words = vec![0; numbers.iter().max().map_or(0, |last| last / BITS) + 1];
    numbers.iter().for_each(|number| words[number / BITS] |= 1 << (number % BITS));
    words
}

/// Where a container forbids it, memory still comes from the nearest node that has some.
fn bind_memory(nodes: &[c_ulong]) {
    // The kernel takes one bit fewer than it is told.
    let bits = nodes.len() * c_ulong::BITS as usize + 1;
    // SAFETY: it only reads `nodes`, and no more than that holds.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_BIND, nodes.as_ptr(), bits) };
}
