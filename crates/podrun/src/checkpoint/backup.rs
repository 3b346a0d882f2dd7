//! Sends an instance's part to one on the next site, so that the loss of a host loses nothing.

use std::collections::BTreeMap;
use std::mem;
use std::sync::mpsc::{self, Sender};

use podrun_collective::{Error, Messenger, Result, Transfer};
use podrun_layout::Instance;
use serde::{Deserialize, Serialize};

use super::agreement::malformed;
use super::part::Part;
use super::state::{Buffer, Bytes, Tensor, try_with_capacity};
use crate::Job;

/// Each directory has a tag of its own, since their saves may overlap. Programs take theirs from 0
/// up, and sharded training takes -1.
pub fn tag(directory_key: u64) -> i64 {
    -2 - (directory_key >> 2) as i64
}

/// A tensor's name, type, shape, start and length.
type Form = (String, String, Vec<usize>, Option<u64>, usize);

#[derive(Serialize, Deserialize)]
struct Description {
    instance: usize,
    tensors: Vec<Form>,
    tied: BTreeMap<String, String>,
}

/// The instance that keeps a copy of `instance`'s part, if there is another site.
fn keeper(sites: &[Vec<usize>], instance: usize) -> Option<usize> {
    let position = |members: &Vec<usize>| members.iter().position(|&one| one == instance);
    let (site, at) =
        sites.iter().map(position).enumerate().find_map(|(site, at)| Some((site, at?)))?;
    let next = &sites[(site + 1) % sites.len()];
    (sites.len() > 1).then(|| next[at % next.len()])
}

/// Sends `parts` to this instance's keeper, and calls `keep` with each part that comes to it.
pub fn exchange(
    job: &Job,
    (sites, tag): (&[Vec<usize>], i64),
    parts: Vec<Part>,
    mut keep: impl FnMut(Part),
) -> Result<()> {
    let own = job.instance().0;
    let Some(to) = keeper(sites, own) else { return Ok(()) };
    let messenger = crate::job::messenger(job)?;
    let sends = send(job, &messenger, parts, (to, tag))?;
    for from in (0..job.num_instances()).filter(|&one| keeper(sites, one) == Some(own)) {
        receive(job, &messenger, (from, tag), &mut keep)?;
    }
    sends.iter().try_for_each(|send| send.wait(None).map(drop))
}

fn send(
    job: &Job,
    messenger: &Messenger,
    parts: Vec<Part>,
    (to, tag): (usize, i64),
) -> Result<Vec<Transfer>> {
    let (mut descriptions, mut contents) = (Vec::new(), Vec::new());
    for Part { instance, tensors: whole, tied } in parts {
        let mut tensors = Vec::new();
        for (name, Tensor { dtype, shape, slice_start, bytes }) in whole {
            let Bytes::InMemory(bytes) = bytes else { unreachable!("an adapter has copied them") };
            tensors.push((name, dtype, shape, slice_start, bytes.range.len()));
            contents.push(bytes);
        }
        descriptions.push(Description { instance, tensors, tied });
    }
    let text = serde_json::to_vec(&descriptions).map_err(malformed)?;
    let messages =
        [text.len().to_le_bytes().into(), text].into_iter().map(Buffer::from).chain(contents);
    messages.map(|bytes| messenger.send::<u8>(job, (Instance(to), tag), bytes)).collect()
}

fn receive(
    job: &Job,
    messenger: &Messenger,
    (from, tag): (usize, i64),
    keep: &mut impl FnMut(Part),
) -> Result<()> {
    let next = |len: usize, name: &str| {
        let ((sender, filled), mut empty) =
            (mpsc::channel(), try_with_capacity(len, "save", name)?);
        empty.resize(len, 0);
        let from = (Some(Instance(from)), tag);
        messenger.receive::<u8>(job, from, Lent(empty, sender))?.wait(None)?;
        filled.recv().map_err(|error| Error::Checkpoint(error.to_string()))
    };
    let len = bytemuck::pod_read_unaligned(&next(size_of::<usize>(), "")?);
    let descriptions: Vec<_> = serde_json::from_slice(&next(len, "")?).map_err(malformed)?;
    let tensor = |(name, dtype, shape, slice_start, len): Form| {
        let bytes = Bytes::InMemory(next(len, &name)?.into());
        Ok((name, Tensor { dtype, shape, slice_start, bytes }))
    };
    for Description { instance, tensors, tied } in descriptions {
        let tensors = tensors.into_iter().map(tensor).collect::<Result<_>>()?;
        keep(Part { instance, tensors, tied });
    }
    Ok(())
}

/// A buffer that comes back once the messenger has filled and dropped it.
struct Lent(Vec<u8>, Sender<Vec<u8>>);

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let _ = self.1.send(mem::take(&mut self.0));
    }
}
