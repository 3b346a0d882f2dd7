//! Where a checkpoint's tensors lie: each is a list of pieces, in safetensors files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use safetensors::tensor::{Dtype, Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use super::state::CHUNK_BYTES;

/// The one file of tensors in version 1.
pub const ONLY_FILE: &str = "tensors.safetensors";
const NAME_DIGITS: usize = 16;

/// The tensors that one folder holds.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Contents {
    pub tensors: BTreeMap<String, Entry>,
    /// Further names, each with that of the tensor whose memory it shares.
    pub tied: BTreeMap<String, String>,
    pub files: BTreeMap<String, FileInfo>,
    /// The instances whose parts are here, and how many have one.
    pub parts: Vec<usize>,
    pub num_parts: usize,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
}

/// Some of a tensor's bytes, in row-major order.
#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    /// The offset in the tensor.
    pub start: u64,
    pub bytes: u64,
    pub file: String,
    /// The offset in the file.
    pub offset: u64,
    pub blake3: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileInfo {
    pub bytes: u64,
    pub header_bytes: u64,
    pub header_blake3: String,
}

/// A range of a file, with the hash that it must have.
pub struct Checksum<'a> {
    pub range: Range<u64>,
    pub blake3: &'a str,
}

impl Checksum<'_> {
    pub fn matches(&self, file: &File) -> io::Result<bool> {
        let Range { start, end } = self.range;
        let mut buffer = vec![0; (end - start).min(CHUNK_BYTES as u64) as usize];
        let mut hasher = blake3::Hasher::new();
        for at in (start..end).step_by(CHUNK_BYTES) {
            let chunk = &mut buffer[..(end - at).min(CHUNK_BYTES as u64) as usize];
            file.read_exact_at(chunk, at)?;
            hasher.update(chunk);
        }
        Ok(hasher.finalize().to_hex().as_str() == self.blake3)
    }
}

impl Contents {
    /// Returns each file's checksums, which together cover it.
    pub fn checksums(&self) -> BTreeMap<&str, Vec<Checksum<'_>>> {
        let mut all = BTreeMap::<&str, Vec<_>>::new();
        for (name, FileInfo { header_bytes, header_blake3: blake3, .. }) in &self.files {
            all.insert(name, vec![Checksum { range: 0..*header_bytes, blake3 }]);
        }
        for Piece { bytes, file, offset, blake3, .. } in self.pieces().map(|(_, piece)| piece) {
            // In version 1 the header's hash is that of the whole file.
            if file != ONLY_FILE {
                let range = *offset..offset.saturating_add(*bytes);
                all.entry(file).or_default().push(Checksum { range, blake3 });
            }
        }
        all
    }

    pub fn pieces(&self) -> impl Iterator<Item = (&str, &Piece)> {
        let tensors = self.tensors.iter();
        tensors.flat_map(|(name, entry)| entry.pieces.iter().map(move |piece| (&**name, piece)))
    }

    /// Whether it names only files of its own folder, and only bytes that those have.
    pub fn is_consistent(&self) -> bool {
        let fits = |(_, piece): (_, &Piece)| {
            let end = piece.offset.checked_add(piece.bytes);
            self.files.get(&piece.file).zip(end).is_some_and(|(file, end)| end <= file.bytes)
        };
        self.files.iter().all(|(name, file)| is_file_name(name) && file.header_bytes <= file.bytes)
            && self.pieces().all(fits)
    }

    /// Adds another instance's part.
    pub fn merge(&mut self, other: Self) {
        for (name, Entry { dtype, shape, pieces }) in other.tensors {
            let empty = Entry { dtype, shape, pieces: Vec::new() };
            self.tensors.entry(name).or_insert(empty).pieces.extend(pieces);
        }
        self.tied.extend(other.tied);
        self.files.extend(other.files);
        self.parts.extend(other.parts);
        self.parts.dedup();
        self.num_parts = other.num_parts;
    }

    /// Reads the table of version 1's file. Returns `None` if that is no safetensors file.
    pub fn of_only_file(file: &File, blake3: &str) -> io::Result<Option<Self>> {
        let (bytes, mut len_bytes) = (file.metadata()?.len(), [0; 8]);
        let Some(rest) = bytes.checked_sub(len_bytes.len() as u64) else { return Ok(None) };
        file.read_exact_at(&mut len_bytes, 0)?;
        let header_len = u64::from_le_bytes(len_bytes);
        let Some(data_bytes) = rest.checked_sub(header_len).filter(|_| header_len < 1 << 30) else {
            return Ok(None);
        };
        let mut header = vec![0; header_len as usize];
        file.read_exact_at(&mut header, len_bytes.len() as u64)?;
        let metadata = serde_json::from_slice::<Metadata>(&header).ok();
        let Some(metadata) = metadata.filter(|all| all.data_len() as u64 == data_bytes) else {
            return Ok(None);
        };
        let entry = |(name, info): (String, &TensorInfo)| {
            let (start, end) = info.data_offsets;
            let piece = Piece {
                start: 0,
                bytes: (end - start) as u64,
                file: ONLY_FILE.into(),
                offset: bytes - data_bytes + start as u64,
                blake3: String::new(),
            };
            (
                name,
                Entry {
                    dtype: info.dtype.to_string(),
                    shape: info.shape.clone(),
                    pieces: vec![piece],
                },
            )
        };
        let info = FileInfo { bytes, header_bytes: bytes, header_blake3: blake3.into() };
        Ok(Some(Self {
            tensors: metadata.tensors().into_iter().map(entry).collect(),
            files: [(ONLY_FILE.into(), info)].into(),
            parts: vec![0],
            num_parts: 1,
            ..Self::default()
        }))
    }
}

/// A file is named by the hash of what it holds.
pub fn file_name(hash: blake3::Hash) -> String {
    format!("tensors-{}.safetensors", &hash.to_hex()[..NAME_DIGITS])
}

pub fn is_file_name(name: &str) -> bool {
    let hash = name.strip_prefix("tensors-").and_then(|rest| rest.strip_suffix(".safetensors"));
    let is_hash = |hash: &str| hash.len() == NAME_DIGITS && u64::from_str_radix(hash, 16).is_ok();
    name == ONLY_FILE || hash.is_some_and(is_hash)
}

/// The bytes of one element.
pub fn width(dtype: &str) -> io::Result<usize> {
    Ok(parse_type(dtype)?.bitsize().div_ceil(8))
}

fn parse_type(dtype: &str) -> io::Result<Dtype> {
    Ok(serde_json::from_value(dtype.into())?)
}

/// The start of a safetensors file with tensors of these names, types and shapes, in this order.
/// Put wide elements first, so that each tensor is aligned.
pub fn header<'a>(
    tensors: impl IntoIterator<Item = (&'a str, &'a str, Vec<usize>)>,
) -> io::Result<Vec<u8>> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, dtype, shape) in tensors {
        let data_offsets = (end, end + width(dtype)? * shape.iter().product::<usize>());
        end = data_offsets.1;
        infos.push((name.into(), TensorInfo { dtype: parse_type(dtype)?, shape, data_offsets }));
    }
    // Transformers refuses a file that does not name its framework.
    let notes = Some([("format".into(), "pt".into())].into());
    let mut text = serde_json::to_vec(&Metadata::new(notes, infos).map_err(io::Error::other)?)?;
    serde_json::from_slice::<Metadata>(&text)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes()[..], &text].concat())
}
