//! Keeps each part of a sharded state in two instances' memory, for the survivors of a death.

use podrun_collective::{Error, Result};
use podrun_layout::Instance;
use podrun_rendezvous::{AttemptInfo, Report};
use serde_json::{Map, Value};

use super::agreement::{broadcast, gather};
use super::part::Part;
use super::writer::SaveGuard;
use super::{Checkpoints, State, backup};
use crate::{Job, environment};

/// A copy has no tag in common with a save, whose transfers may still be under way.
const TAG_KEY: u64 = 1 << 63;

/// What one instance holds of the state after `step`.
struct Held {
    number: u64,
    step: u64,
    /// Its own part, and those that it keeps for others.
    parts: Vec<Part>,
    values: Map<String, Value>,
}

#[derive(Default)]
pub struct PeerCopies {
    /// The instances of each host. On one host, each instance counts as a host.
    hosts: Vec<Vec<usize>>,
    tag: i64,
    /// The older of two goes only once all instances have the newer.
    held: Vec<Held>,
}

impl PeerCopies {
    /// A collective call.
    fn new(job: &Job, directory_key: u64) -> Result<Self> {
        let attempt = AttemptInfo::of_this_process().map_err(Error::Setup)?;
        if environment::read()?.is_none() || attempt.has_mpi_ranks {
            return Err(Error::InvalidArgument(
                "survivors can save a peer's copy only under `podrun run`, and without MPI; start \
                 the job in that way, or drop `peer_copy_every`"
                    .into(),
            ));
        }
        let firsts = gather(job, &podrun_collective::local_instances(job).start)?;
        let instances: Vec<_> = (0..job.num_instances()).collect();
        let is_one_host = firsts.iter().all(|&first| first == 0);
        let hosts = instances.chunk_by(|&a, &b| !is_one_host && firsts[a] == firsts[b]);
        let tag = backup::tag(directory_key ^ TAG_KEY);
        Ok(Self { hosts: hosts.map(Vec::from).collect(), tag, held: Vec::new() })
    }

    /// A collective call.
    fn add(&mut self, job: &Job, step: u64, state: State) -> Result<()> {
        let (own, State { tensors, tied, values }) = (job.instance(), state);
        let values = broadcast(job, (own == Instance(0)).then_some(values), Instance(0))?;
        let mut parts = vec![Part { instance: own.0, tensors, tied }];
        backup::exchange(job, (&self.hosts, self.tag), parts.clone(), |kept| parts.push(kept))?;
        let number = self.held.last().map_or(0, |last| last.number + 1);
        self.held.push(Held { number, step, parts, values });
        job.barrier()?;
        self.held.retain(|one| one.number == number);
        Ok(())
    }

    /// The newest copy that all `survivors` have, with each part on one of them. A collective call.
    fn share_out(mut self, survivors: &Job) -> Result<Result<Held, String>> {
        let newest = gather(survivors, &self.held.last().map(|last| last.number))?;
        let newest = newest.into_iter().min().flatten();
        let Some(mut held) = self.held.drain(..).find(|one| Some(one.number) == newest) else {
            return Ok(Err("the first copy of the state had not been made".into()));
        };
        let all: Vec<Vec<_>> =
            gather(survivors, &held.parts.iter().map(|part| part.instance).collect())?;
        let writer = |part: usize| {
            let owner = all.iter().position(|parts| parts[0] == part);
            owner.or_else(|| all.iter().position(|parts| parts.contains(&part)))
        };
        if let Some(lost) = self.hosts.concat().into_iter().find(|&part| writer(part).is_none()) {
            return Ok(Err(format!("instance {lost} and the keeper of its copy are both gone")));
        }
        let own = survivors.instance().0;
        held.parts.retain(|part| writer(part.instance) == Some(own));
        held.parts.iter_mut().for_each(|part| part.instance = own);
        Ok(Ok(held))
    }
}

impl Checkpoints {
    /// For adapters: keeps `state` in memory, here and on a peer. A collective call.
    #[doc(hidden)]
    pub fn copy_to_peer(&mut self, state: State) -> Result<()> {
        let copies = match self.peer_copies.take() {
            Some(copies) => copies,
            None => PeerCopies::new(&self.job, super::key(&self.job, &self.directory)?)?,
        };
        self.peer_copies.insert(copies).add(&self.job, self.step, state)
    }

    /// For adapters: if a peer has died, saves the newest copy with the instances that are left.
    /// Returns whether the launcher knows of that death.
    #[doc(hidden)]
    pub fn save_peer_copies(&mut self, error: &str) -> bool {
        let has_left = |one| podrun_collective::has_left(&self.job, Instance(one));
        let has_lost_peer =
            podrun_collective::has_failed(&self.job) || (0..self.job.num_instances()).any(has_left);
        if !has_lost_peer {
            return false;
        }
        let copies = self.peer_copies.take().unwrap_or_default();
        podrun_collective::leave(&self.job);
        // The copies tell how far each has come, so none counts as having fallen behind.
        let has_joined = self.join_survivors(0, error, "the state is sharded");
        if has_joined {
            let saved = self.write_copies(copies).unwrap_or_else(|error| Err(error.to_string()));
            let outcome = saved.map_err(|why| Report::cut(&why));
            podrun_collective::report(&self.job, Report::LastSave(outcome));
        }
        has_joined
    }

    fn write_copies(&mut self, copies: PeerCopies) -> Result<Result<u64, String>> {
        let Held { step, parts, values, .. } = match copies.share_out(&self.job)? {
            Ok(held) => held,
            Err(why) => return Ok(Err(why)),
        };
        let mut writer = self.take_writer()?;
        let (guard, role) = (SaveGuard::begin(&self.job), self.next_role(false));
        writer.start_sharded(guard, (step, role), parts, values)?;
        self.writer.insert(writer).flush()?;
        Ok(Ok(step))
    }
}
