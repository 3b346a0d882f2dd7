//! Lets a cgroup of v2 have children with memory limits.
//!
//! Only one that has no processes can. So those move into a child, until the last job has ended.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use podrun_log::debug;

const OTHERS: &str = "podrun-others";
/// A process may fork while it is being moved, so that takes several rounds.
const ROUNDS: usize = 10;
const LOCK_TRIES: usize = 300;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// Returns the cgroup in which a process of `own` makes its children.
pub(super) fn parent(own: PathBuf) -> PathBuf {
    own.parent().filter(|_| own.ends_with(OTHERS)).map_or(own.clone(), Path::to_owned)
}

/// Keeps other agents from changing `parent` while the file is open. Any user can hold this lock,
/// so it is not awaited for long.
pub(super) fn lock(parent: &Path) -> Option<File> {
    let folder = File::open(parent).ok()?;
    for _ in 0..LOCK_TRIES {
        if folder.try_lock().is_ok() {
            return Some(folder);
        }
        thread::sleep(LOCK_PAUSE);
    }
    None
}

/// Gives the children of `parent` the memory controller, if `parent` is ours to arrange.
pub(super) fn enable_memory(parent: &Path) {
    let has_memory = |file| {
        let names = fs::read_to_string(parent.join(file)).unwrap_or_default();
        names.split_whitespace().any(|name| name == "memory")
    };
    if has_memory("cgroup.controllers") && !has_memory("cgroup.subtree_control") && is_ours(parent)
    {
        let _ = fs::create_dir(parent.join(OTHERS));
        let is_enabled = (0..ROUNDS).any(|_| {
            move_all(parent, &parent.join(OTHERS));
            write(parent, "cgroup.subtree_control", "+memory").is_ok()
        });
        debug!("enabling the memory controller in {}: {is_enabled}", parent.display());
    }
}

/// Undoes [`enable_memory`], unless another child still needs it.
pub(super) fn restore(parent: &Path) {
    let entries = fs::read_dir(parent).into_iter().flatten().flatten().map(|entry| entry.path());
    let others = parent.join(OTHERS);
    if entries.filter(|path| path.is_dir()).eq([others.clone()]) {
        let _ = write(parent, "cgroup.subtree_control", "-memory");
        (0..ROUNDS).any(|_| {
            move_all(&others, parent);
            fs::remove_dir(&others).is_ok()
        });
    }
}

/// A container has its own root. Elsewhere systemd would undo our change, unless it has delegated.
fn is_ours(cgroup: &Path) -> bool {
    let is_marked = |name| rustix::fs::getxattr(cgroup, name, &mut [0; 1]).is_ok();
    // The machine's own root has no such file.
    (cgroup == Path::new("/sys/fs/cgroup") && cgroup.join("cgroup.type").exists())
        || ["user.delegate", "trusted.delegate"].into_iter().any(is_marked)
}

fn move_all(from: &Path, to: &Path) {
    let pids = fs::read_to_string(from.join("cgroup.procs")).unwrap_or_default();
    pids.lines().for_each(|pid| _ = write(to, "cgroup.procs", pid));
}

/// The file is not created: if it is missing, this is no cgroup file system.
pub(super) fn write(cgroup: &Path, name: &str, text: &str) -> io::Result<()> {
    File::options().write(true).open(cgroup.join(name))?.write_all(text.as_bytes())
}
