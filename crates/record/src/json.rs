//! Reads podrun's JSON files, up to a limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_MIB: u64 = 256;

/// The bytes of a JSON file, or of one with a JSON value on each line.
pub fn read_json(path: &Path) -> io::Result<Vec<u8>> {
    let (file, most, mut bytes) = (File::open(path)?, MAX_MIB << 20, Vec::new());
    // A pipe or a device has no length.
    if file.metadata()?.len() <= most && file.take(most + 1).read_to_end(&mut bytes)? as u64 <= most
    {
        return Ok(bytes);
    }
    Err(io::Error::other(format!("it is over {MAX_MIB} MiB, which is the limit for a JSON file")))
}
