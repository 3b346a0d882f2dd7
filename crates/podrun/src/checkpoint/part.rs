//! Writes one instance's part of a checkpoint, and links the files that the last one has already.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::contents::{self, Contents, Entry, FileInfo, Piece};
use super::format::{MANIFEST, Manifest};
use super::state::Tensor;

/// Less than this is written anew each time, and in one file.
const WORTH_A_FILE: usize = 64 << 10;

/// An instance's tensors, or its slices of them.
#[derive(Clone)]
pub struct Part {
    pub instance: usize,
    pub tensors: BTreeMap<String, Tensor>,
    pub tied: BTreeMap<String, String>,
}

/// The newest checkpoint of the folder.
pub struct Previous {
    path: PathBuf,
    contents: Contents,
}

impl Previous {
    /// One that does not load has nothing to link to.
    pub fn read(path: PathBuf) -> Option<Self> {
        let contents = Manifest::parse(&fs::read(path.join(MANIFEST)).ok()?).ok()?.contents?;
        Some(Self { path, contents })
    }

    /// It is verified first, or one damaged file would spoil all later checkpoints.
    fn link(&self, name: &str, sums: &[contents::Checksum<'_>], draft: &Path) -> io::Result<bool> {
        let file = File::open(self.path.join(name))?;
        let mut is_whole = file.metadata()?.len() == self.contents.files[name].bytes;
        for sum in sums {
            is_whole = is_whole && sum.matches(&file)?;
        }
        if is_whole {
            // A scratch disk is purged of old files.
            file.set_modified(SystemTime::now())?;
            fs::hard_link(self.path.join(name), draft.join(name))?;
        }
        Ok(is_whole)
    }
}

struct Item<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    blake3: String,
}

impl Item<'_> {
    fn start(&self) -> u64 {
        self.tensor.slice_start.unwrap_or(0)
    }

    fn entry(&self, file: &str, offset: u64) -> (String, Entry) {
        let (bytes, blake3) = (self.tensor.bytes.len() as u64, self.blake3.clone());
        let pieces = vec![Piece { start: self.start(), bytes, file: file.into(), offset, blake3 }];
        let (dtype, shape) = (self.tensor.dtype.clone(), self.tensor.shape.clone());
        (self.name.into(), Entry { dtype, shape, pieces })
    }
}

impl Part {
    /// Writes and syncs its files in `draft`.
    pub fn write(&self, draft: &Path, previous: Option<&Previous>) -> io::Result<Contents> {
        let mut items = HashMap::new();
        for (name, tensor) in &self.tensors {
            let blake3 = tensor.bytes.hash()?.to_string();
            items.insert(&**name, Item { name, tensor, blake3 });
        }
        let (parts, tied) = (vec![self.instance], self.tied.clone());
        let mut written = Contents { parts, tied, ..Contents::default() };
        let unchanged = previous.map(|it| link_unchanged(it, &mut items, draft, &mut written));
        let mut unchanged = unchanged.unwrap_or_default();
        if unchanged.iter().map(|name| items[name].tensor.bytes.len()).sum::<usize>() < WORTH_A_FILE
        {
            unchanged.clear();
        }
        // Frozen weights seldom have the size of trained ones, such as an adapter's. So with files
        // by size, even the second save can link to the first one's.
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for item in items.into_values() {
            let size = (item.tensor.bytes.len() / WORTH_A_FILE).checked_ilog2();
            groups.entry((unchanged.contains(item.name), size)).or_default().push(item);
        }
        groups.into_values().try_for_each(|group| write_file(group, draft, &mut written))?;
        Ok(written)
    }
}

/// Takes the linked ones out of `items`. Returns the other unchanged ones.
fn link_unchanged<'a>(
    previous: &Previous,
    items: &mut HashMap<&'a str, Item<'a>>,
    draft: &Path,
    written: &mut Contents,
) -> HashSet<&'a str> {
    let mut by_file = BTreeMap::<&str, Vec<_>>::new();
    for (name, piece) in previous.contents.pieces() {
        let old = &previous.contents.tensors[name];
        let same = items.get(name).filter(|new| {
            (new.start(), &new.blake3, &new.tensor.dtype, &new.tensor.shape)
                == (piece.start, &piece.blake3, &old.dtype, &old.shape)
        });
        by_file.entry(&piece.file).or_default().push(same.map(|new| (new.name, piece.offset)));
    }
    let (checksums, mut unchanged) = (previous.contents.checksums(), HashSet::new());
    for (file, pieces) in by_file {
        let info = &previous.contents.files[file];
        let is_wanted = info.bytes >= WORTH_A_FILE as u64 && pieces.iter().all(Option::is_some);
        // Where a link cannot be made, the file is written.
        if is_wanted && previous.link(file, &checksums[file], draft).unwrap_or(false) {
            written.files.insert(file.into(), info.clone());
            for (name, offset) in pieces.into_iter().flatten() {
                written.tensors.extend(items.remove(name).map(|item| item.entry(file, offset)));
            }
        } else {
            unchanged.extend(pieces.into_iter().flatten().map(|(name, _)| name));
        }
    }
    unchanged
}

fn write_file(mut items: Vec<Item<'_>>, draft: &Path, written: &mut Contents) -> io::Result<()> {
    let width = |item: &Item<'_>| contents::width(&item.tensor.dtype).unwrap_or(1);
    items.sort_by_cached_key(|item| (Reverse(width(item)), item.name));
    let header = contents::header(items.iter().map(|item| {
        let Item { name, tensor, .. } = *item;
        let flat = tensor.slice_start.map(|_| vec![tensor.bytes.len() / width(item)]);
        (name, &*tensor.dtype, flat.unwrap_or_else(|| tensor.shape.clone()))
    }))?;
    let mut hasher = blake3::Hasher::new();
    for item in &items {
        hasher.update(item.name.as_bytes()).update(item.blake3.as_bytes());
        hasher.update(&item.start().to_le_bytes());
    }
    let name = contents::file_name(hasher.update(&header).finalize());
    let mut file = BufWriter::new(File::create_new(draft.join(&name))?);
    file.write_all(&header)?;
    let header_bytes = header.len() as u64;
    let mut bytes = header_bytes;
    for item in &items {
        item.tensor.bytes.for_each_chunk(|chunk| file.write_all(chunk))?;
        written.tensors.extend([item.entry(&name, bytes)]);
        bytes += item.tensor.bytes.len() as u64;
    }
    file.into_inner()?.sync_all()?;
    let header_blake3 = blake3::hash(&header).to_string();
    written.files.insert(name, FileInfo { bytes, header_bytes, header_blake3 });
    Ok(())
}
