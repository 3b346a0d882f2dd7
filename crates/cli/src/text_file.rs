//! Reads a file that a person has written.

use std::fs::File;
use std::io::Read;
use std::path::Path;

/// Reads no further than the limit, since the path may be that of a data set, or of a device.
pub fn read(path: &Path, most_mib: u64) -> Result<String, String> {
    let (most_bytes, mut bytes) = (most_mib << 20, Vec::new());
    match File::open(path).and_then(|file| file.take(most_bytes + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(format!("cannot read {path:?}: {error}; check the path")),
        Ok(len) if len as u64 > most_bytes => {
            Err(format!("{path:?} is over {most_mib} MiB; check the path, or shorten the file"))
        }
        Ok(_) => Ok(podrun_layout::text::decode(&bytes)),
    }
}
