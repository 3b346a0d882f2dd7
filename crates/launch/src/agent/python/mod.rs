//! What runs inside any Python program of a job, whether or not that imports podrun.
//!
//! Each instance gets a `sitecustomize` on its `PYTHONPATH`. That lies in the agent's memory, as a
//! zip archive, so nothing is left behind.

mod zip;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process;

use rustix::fs::{MemfdFlags, memfd_create};

/// Asks for Python's stacks. It is a real-time signal that no common runtime uses.
pub(super) const STACKS_SIGNAL: i32 = 59;
const MODULES: [(&str, &[u8]); 3] = [
    ("sitecustomize.py", include_bytes!("sitecustomize.py")),
    ("podrun_imports.py", include_bytes!("podrun_imports.py")),
    ("podrun_whole_files.py", include_bytes!("podrun_whole_files.py")),
];

pub(super) struct Hooks {
    modules: File,
    /// Where Python answers that signal.
    pub stacks: File,
}

impl Hooks {
    pub fn new() -> io::Result<Self> {
        let file = |name| memfd_create(name, MemfdFlags::CLOEXEC).map(File::from);
        let mut modules = file("podrun-python")?;
        modules.write_all(&zip::archive(&MODULES))?;
        Ok(Self { modules, stacks: file("podrun-stacks")? })
    }

    /// What to set for an instance, whose `PYTHONPATH` would be `python_path`.
    pub fn variables(&self, python_path: Option<&OsStr>) -> [(OsString, OsString); 2] {
        let path = |file: &File| format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        let mut longer = OsString::from(path(&self.modules));
        if let Some(rest) = python_path.filter(|rest| !rest.is_empty()) {
            longer.extend([OsStr::new(":"), rest]);
        }
        let request = format!("{STACKS_SIGNAL}:{}", path(&self.stacks));
        [("PYTHONPATH".into(), longer), ("PODRUN_STACKS".into(), request.into())]
    }
}
