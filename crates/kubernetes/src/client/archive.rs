//! Packs the working directory for `--sync`.

use podrun_console::Error;
use podrun_ssh::FileTree;

/// Each pod keeps the archive in its memory.
const MAX_MIB: u64 = 100;

pub(crate) fn of_working_directory() -> Result<Vec<u8>, Error> {
    let (tree, mut archive, mut bytes) =
        (FileTree::working_directory()?, tar::Builder::new(Vec::new()), 0);
    archive.follow_symlinks(false);
    for path in tree.paths() {
        let unreadable = |error| {
            Error::usage(format!("--sync cannot read {path:?}: {error}; add it to .gitignore"))
        };
        let file = path.symlink_metadata().map_err(unreadable)?;
        // Each entry has a header of this size.
        bytes += 512 + if file.is_file() { file.len() } else { 0 };
        if bytes > MAX_MIB << 20 {
            return Err(Error::usage(format!(
                "--sync brings at most {MAX_MIB} MiB to Kubernetes, and passes that at {path:?}; name large files in .gitignore, and put data on a volume"
            )));
        }
        if file.is_file() || file.is_dir() || file.is_symlink() {
            archive.append_path(path).map_err(unreadable)?;
        }
    }
    archive.into_inner().map_err(Error::new)
}
