//! Finds how much of the host's memory this process and its neighbours may use.

use std::fs;
use std::path::{Path, PathBuf};

/// The folder of this process's memory cgroup, and whether that is of v2.
pub fn own_cgroup() -> Option<(PathBuf, bool)> {
    let listing = fs::read_to_string("/proc/self/cgroup").ok()?;
    let path_of = |wanted: &str| {
        listing.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == wanted).then(|| path.trim_start_matches('/'))
        })
    };
    match path_of("memory") {
        Some(path) => Some((Path::new("/sys/fs/cgroup/memory").join(path), false)),
        None => Some((Path::new("/sys/fs/cgroup").join(path_of("")?), true)),
    }
}

/// The host's memory in bytes, or less where a container or a scheduler has set a limit.
pub fn usable_bytes() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    own_cgroup().and_then(|(folder, _)| lowest_limit(&folder)).unwrap_or(u64::MAX).min(installed)
}

fn lowest_limit(cgroup: &Path) -> Option<u64> {
    let files = |folder: &Path| ["memory.max", "memory.limit_in_bytes"].map(|one| folder.join(one));
    let limit = |file| fs::read_to_string(file).ok()?.trim().parse().ok();
    cgroup.ancestors().flat_map(files).filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parents_limit_counts() {
        let root = tempfile::tempdir().unwrap();
        let own = root.path().join("job/step");
        fs::create_dir_all(&own).unwrap();
        fs::write(own.join("memory.max"), "max\n").unwrap();
        assert_eq!(lowest_limit(&own), None);
        fs::write(root.path().join("job/memory.max"), "4096\n").unwrap();
        fs::write(root.path().join("memory.max"), "8192\n").unwrap();
        assert_eq!(lowest_limit(&own), Some(4096));
    }
}
