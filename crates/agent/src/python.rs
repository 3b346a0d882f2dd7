//! What runs inside any Python program of a job, whether or not that imports podrun.
//!
//! Each instance gets `python/podrun_hooks` on its `PYTHONPATH`, as a zip archive in the agent's
//! memory, so that nothing is left behind.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};

use podrun_process::memory_file::{self, path};
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

/// The signal that asks for Python's stacks. It is a real-time one that no common runtime uses.
pub(crate) const STACKS_SIGNAL: i32 = 59;

/// Pairs each file of `python/podrun_hooks`, which the crate links to, with its content.
macro_rules! embed {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/podrun_hooks/", $name)))),*]
    };
}
const FILES: &[(&str, &str)] = &embed!(
    "__init__.py" "accelerate.py" "debug.py" "debugger.py" "exact.py" "files.py" "jax.py"
    "mpi4py.py" "sitecustomize.py" "torch.py" "verify/__init__.py" "verify/jax.py" "verify/keras.py"
    "verify/torch.py"
);

pub(crate) struct PythonHooks {
    modules: File,
    /// The file to which Python writes its stacks.
    pub stacks: File,
}

impl PythonHooks {
    pub fn new() -> io::Result<Self> {
        let mut archive = ZipWriter::new(io::Cursor::new(Vec::new()));
        for &(name, source) in FILES {
            let package = if name == "sitecustomize.py" { "" } else { "podrun_hooks/" };
            archive.start_file(format!("{package}{name}"), SimpleFileOptions::default())?;
            archive.write_all(source.as_bytes())?;
        }
        let mut modules = memory_file::create("podrun-python")?;
        modules.write_all(archive.finish()?.get_ref())?;
        Ok(Self { modules, stacks: memory_file::create("podrun-stacks")? })
    }

    /// Returns what to set for an instance, whose `PYTHONPATH` would be `python_path`.
    pub fn variables(&self, python_path: Option<&OsStr>) -> [(OsString, OsString); 2] {
        let mut longer = OsString::from(path(&self.modules));
        if let Some(rest) = python_path.filter(|rest| !rest.is_empty()) {
            longer.extend([OsStr::new(":"), rest]);
        }
        let request = format!("{STACKS_SIGNAL}:{}", path(&self.stacks));
        [("PYTHONPATH".into(), longer), ("PODRUN_STACKS".into(), request.into())]
    }
}
