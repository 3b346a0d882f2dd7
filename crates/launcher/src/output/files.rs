//! A copy of each instance's output, in `DIRECTORY/1/rank.N/stdout` and `stderr`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use podrun_layout::Instance;
use podrun_protocol::OutputSource;

use super::screen::Piece;

pub(super) struct Files {
    directory: PathBuf,
    num_instances: usize,
}

impl Files {
    pub fn new(directory: &Path, num_instances: usize) -> Self {
        Self { directory: directory.into(), num_instances }
    }

    pub fn create(&self) -> Result<(), String> {
        let mut sources = (0..self.num_instances).map(Instance).flat_map(OutputSource::both);
        sources.try_for_each(|source| self.with(source, |path| File::create(path).map(drop)))
    }

    /// The file is opened for each piece, since a large job has more files than we may hold open.
    pub fn push(&self, source: OutputSource, piece: &Piece) -> Result<(), String> {
        match piece {
            Piece::Chunk(chunk) if source != OutputSource::LAUNCHER => self.with(source, |path| {
                File::options().create(true).append(true).open(path)?.write_all(chunk)
            }),
            _ => Ok(()),
        }
    }

    fn with(
        &self,
        source: OutputSource,
        act: impl Fn(&Path) -> io::Result<()>,
    ) -> Result<(), String> {
        let (digits, rank) = (self.num_instances.to_string().len(), source.instance.0);
        let path = self.directory.join(format!("1/rank.{rank:0digits$}/{}", source.stream.name()));
        // A resize may add instances, so the folder can be new at any time.
        let written = fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| act(&path));
        written.map_err(|error| format!("cannot write {path:?}: {error}; choose another place"))
    }
}
