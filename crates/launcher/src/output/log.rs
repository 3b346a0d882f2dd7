//! The job's log in its run record. Trouble with the record costs one warning, and never the job.

use std::io;
use std::sync::{Arc, Mutex, Once, PoisonError};

use podrun_console as console;
use podrun_protocol::OutputSource;
use podrun_record::Log;

use super::screen::Piece;

pub(crate) fn warn_on_error<T>(result: io::Result<T>) -> Option<T> {
    static WARNING: Once = Once::new();
    let fix = "PODRUN_HOME chooses another place";
    let warn = |error: &io::Error| console::warn(format!("cannot record this job: {error}; {fix}"));
    result.inspect_err(|error| WARNING.call_once(|| warn(error))).ok()
}

/// The log, for any thread. The default keeps nothing.
#[derive(Clone, Default)]
pub(crate) struct SharedLog(Option<Arc<Mutex<Log>>>);

impl SharedLog {
    pub fn new(log: Log) -> Self {
        Self(Some(Arc::new(Mutex::new(log))))
    }

    fn with(&self, write: impl FnOnce(&mut Log) -> io::Result<()>) {
        if let Some(log) = &self.0 {
            warn_on_error(write(&mut log.lock().unwrap_or_else(PoisonError::into_inner)));
        }
    }

    pub(super) fn push(&self, source: OutputSource, piece: &Piece) {
        let (instance, stream) = (source.instance.0, source.stream as usize);
        self.with(|log| match piece {
            Piece::Chunk(lines) if source == OutputSource::LAUNCHER => log.write(lines),
            Piece::Chunk(chunk) => log.push(instance, stream, chunk),
            Piece::End => log.end(instance, stream),
            Piece::Prompter => Ok(()),
        });
    }

    pub fn write(&self, lines: &str) {
        self.with(|log| log.write(lines.as_bytes()));
    }
}
