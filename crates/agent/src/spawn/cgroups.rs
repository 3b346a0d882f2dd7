//! The memory controller of cgroups v1 and v2: its count of OOM kills, and its limits.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{io, process};

use podrun_devices::memory::own_cgroup;
use podrun_layout::Instance;
use podrun_process::subreaper;
use procfs::process::Process;

use super::delegation;

const PREFIX: &str = "podrun-";

fn kills_in(file: &Path) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn kills_in_group(folder: &Path) -> Option<u64> {
    ["memory.events", "memory.oom_control"].iter().find_map(|name| kills_in(&folder.join(name)))
}

/// Tells a kill by the kernel's OOM killer from any other SIGKILL.
pub(crate) struct OomCounter {
    folder: Option<PathBuf>,
    /// The count at the last two marks, the earlier first.
    marks: [u64; 2],
}

impl OomCounter {
    pub fn new() -> Self {
        let mut kills = Self { folder: own_cgroup().map(|(folder, _)| folder), marks: [0; 2] };
        kills.marks = [kills.count(); 2];
        kills
    }

    fn count(&self) -> u64 {
        let of_group = self.folder.as_deref().and_then(kills_in_group);
        of_group.or_else(|| kills_in(Path::new("/proc/vmstat"))).unwrap_or(0)
    }

    /// Call it every few seconds, so that an unrelated kill of long ago does not count.
    pub fn mark(&mut self) {
        self.marks = [self.marks[1], self.count()];
    }

    pub fn has_risen(&self) -> bool {
        self.count() > self.marks[0]
    }
}

/// A cgroup for each instance, below our own.
pub(crate) struct MemoryCgroups {
    pub limit_bytes: u64,
    parent: PathBuf,
    folders: Vec<(Instance, PathBuf)>,
}

impl MemoryCgroups {
    /// Returns `None` where we may not make cgroups.
    pub fn new(instances: impl Iterator<Item = Instance>, bytes: u64) -> Option<Self> {
        let (own, is_v2) = own_cgroup()?;
        let parent = delegation::parent(own);
        let mut limits = Self { limit_bytes: bytes, parent: parent.clone(), folders: Vec::new() };
        // After a failure this is dropped before `limits`, whose drop takes the lock again.
        let _lock = delegation::lock(&parent)?;
        remove_those_of_dead_agents(&parent);
        delegation::enable_memory(&parent);
        let [limit, swap] = match is_v2 {
            true => [("memory.max", bytes), ("memory.swap.max", 0)],
            false => [("memory.limit_in_bytes", bytes), ("memory.memsw.limit_in_bytes", bytes)],
        };
        for instance in instances {
            let folder = parent.join(format!("{PREFIX}{}-{instance}", process::id()));
            let set =
                |(name, value): (&str, u64)| delegation::write(&folder, name, &value.to_string());
            fs::create_dir(&folder).ok()?;
            limits.folders.push((instance, folder.clone()));
            set(limit).ok()?;
            // Not every kernel counts swap.
            let _ = set(swap);
        }
        Some(limits)
    }

    fn folder(&self, instance: Instance) -> Option<&Path> {
        self.folders.iter().find(|(one, _)| *one == instance).map(|(_, folder)| &**folder)
    }

    /// A process that writes 0 to this file joins the instance's cgroup.
    pub fn procs_file(&self, instance: Instance) -> io::Result<File> {
        let folder = self.folder(instance).ok_or(io::ErrorKind::NotFound)?;
        File::options().write(true).open(folder.join("cgroup.procs"))
    }

    pub fn has_killed(&self, instance: Instance) -> bool {
        self.folder(instance).and_then(kills_in_group).is_some_and(|kills| kills > 0)
    }
}

impl Drop for MemoryCgroups {
    fn drop(&mut self) {
        // Only an empty cgroup can be removed.
        subreaper::kill_all(&[]);
        self.folders.iter().for_each(|(_, folder)| _ = fs::remove_dir(folder));
        let _ = delegation::lock(&self.parent).map(|_lock| delegation::restore(&self.parent));
    }
}

fn remove_those_of_dead_agents(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let agent = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-')?.0.parse().ok());
        if agent.is_some_and(|agent| Process::new(agent).is_err()) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}
