//! A job's log: the newest lines of all its instances, in two files of bounded size.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::files::private_file;
use crate::secrets::Secrets;

const NEWER: &str = "log";
const OLDER: &str = "log.1";
/// An empty file, which shows that lines have been dropped.
const CUT: &str = "log.cut";
/// Starts a line that gives the time of the lines after it. Those of instances start with their tag.
pub(crate) const TIME_PREFIX: &str = "#time ";
const FILE_BYTES: usize = 4 << 20;
/// A longer line is split.
const LINE_BYTES: usize = 64 << 10;

/// Takes output in pieces, and writes whole lines.
pub struct Log {
    folder: PathBuf,
    /// The newer file, or `None` once a write has failed.
    file: Option<File>,
    len: usize,
    /// The last such line.
    time_line: String,
    secrets: Secrets,
    /// The unfinished last line, by instance and stream.
    unfinished: HashMap<(usize, usize), Vec<u8>>,
}

impl Log {
    pub(crate) fn create(folder: &Path, secrets: Secrets) -> io::Result<Self> {
        let file = private_file(&folder.join(NEWER))?;
        let (len, file) = (file.metadata()?.len() as usize, Some(file));
        Ok(Self {
            folder: folder.into(),
            file,
            len,
            time_line: String::new(),
            secrets,
            unfinished: HashMap::new(),
        })
    }

    /// Adds a piece of one of an instance's streams. After an error, all else is dropped.
    pub fn push(&mut self, instance: usize, stream: usize, piece: &[u8]) -> io::Result<()> {
        let (tag, mut lines) = (format!("[{instance}] "), Vec::with_capacity(2 * piece.len()));
        let line = self.unfinished.entry((instance, stream)).or_default();
        for part in piece.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(part);
            // Of a progress bar, only the last frame is kept.
            let text = line.trim_ascii_end();
            line.drain(..memchr::memrchr(b'\r', text).map_or(0, |at| at + 1));
            if part.ends_with(b"\n") || line.len() > LINE_BYTES {
                lines.extend_from_slice(tag.as_bytes());
                lines.extend_from_slice(line.trim_ascii_end());
                lines.push(b'\n');
                line.clear();
            }
        }
        self.write(&lines)
    }

    /// Ends that stream's last line.
    pub fn end(&mut self, instance: usize, stream: usize) -> io::Result<()> {
        let is_open = self.unfinished.get(&(instance, stream)).is_some_and(|line| !line.is_empty());
        if is_open { self.push(instance, stream, b"\n") } else { Ok(()) }
    }

    /// Adds whole lines.
    pub fn write(&mut self, lines: &[u8]) -> io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let time_line =
            format!("{TIME_PREFIX}{}\n", humantime::format_rfc3339_seconds(SystemTime::now()));
        if time_line == self.time_line && self.len <= FILE_BYTES {
            return self.append(lines);
        }
        self.time_line = time_line;
        self.append(&[self.time_line.as_bytes(), lines].concat())
    }

    /// Adds lines of another log, which have their times.
    pub fn append(&mut self, lines: &[u8]) -> io::Result<()> {
        let Some(mut file) = self.file.take() else { return Ok(()) };
        if self.len > FILE_BYTES {
            if self.folder.join(OLDER).exists() && !self.folder.join(CUT).exists() {
                private_file(&self.folder.join(CUT))?;
            }
            fs::rename(self.folder.join(NEWER), self.folder.join(OLDER))?;
            (file, self.len) = (private_file(&self.folder.join(NEWER))?, 0);
        }
        let lines = self.secrets.redact_bytes(lines);
        file.write_all(&lines)?;
        (self.file, self.len) = (Some(file), self.len + lines.len());
        Ok(())
    }
}

/// Reads a log, also while it is written.
pub struct LogReader {
    folder: PathBuf,
    file: File,
    /// Whether the log's start has been dropped.
    pub is_cut: bool,
}

impl LogReader {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        let file = File::open(folder.join(OLDER)).or_else(|_| File::open(folder.join(NEWER)))?;
        Ok(Self { folder: folder.into(), file, is_cut: folder.join(CUT).exists() })
    }

    /// Copies what has not been read yet.
    pub fn copy_to(&mut self, output: &mut impl Write) -> io::Result<()> {
        loop {
            // This is checked before the copy, since a file that has been rotated is complete.
            let newest = File::open(self.folder.join(NEWER)).ok();
            let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
            let next = newest.filter(|newest| inode(newest) != inode(&self.file));
            io::copy(&mut self.file, output)?;
            let Some(next) = next else { return output.flush() };
            self.file = next;
        }
    }
}
