//! What is done on the store's own host, under the asker's account there.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::choice::{self, Options};
use crate::database::{self, Database};
use crate::{Allocation, Change, Listing, Partition, location};

/// Unless someone has made one of that name, it is the store's host.
pub(crate) const DEFAULT_ALLOCATION: &str = "default";

/// A partition that is to be changed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Target {
    pub name: String,
    /// So that one that has since been made anew is left alone.
    pub id: String,
    pub is_forced: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    List,
    Create {
        name: String,
        allocation: Option<String>,
        is_reconfigurable: bool,
        options: Options,
    },
    Resize {
        target: Target,
        allocation: Option<String>,
        options: Options,
    },
    /// Changes nothing, and fails where a change would.
    CheckOwner(Target),
    Remove(Target),
    CreateAllocation {
        name: String,
        hosts: Vec<String>,
    },
    RemoveAllocation {
        name: String,
        is_forced: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Listing(Listing),
    Change(Box<Change>),
    Done,
}

/// The store has said no. Its text has the fix.
#[derive(Debug)]
struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Refusal {}

pub(crate) fn carry_out(directory: Option<String>, request: Request) -> Result<Answer, String> {
    let directory = match directory
        .map_or_else(location::default_directory, |one| Ok(PathBuf::from(one)))
    {
        Ok(directory) => directory,
        // Whoever has no home directory has made no partitions there.
        Err(_) if matches!(request, Request::List) => {
            return Ok(Answer::Listing(Listing::default()));
        }
        Err(error) => return Err(format!("cannot find the partitions: {error}; set PODRUN_STORE")),
    };
    answer(&directory, request).map_err(|error| match error.downcast::<Refusal>() {
        Ok(refusal) => refusal.0,
        Err(error) => format!(
            "cannot use the partitions in {directory:?}: {error}; check that you may write there \
             and that the file is whole, or set PODRUN_STORE to another directory"
        ),
    })
}

fn answer(directory: &Path, request: Request) -> database::Result<Answer> {
    if matches!(request, Request::List) {
        let mut listing = Database::read(directory)?;
        if listing.allocation(DEFAULT_ALLOCATION).is_err() {
            let (name, hosts) = (DEFAULT_ALLOCATION.into(), vec![podrun_net::host_name()]);
            listing.allocations.insert(0, Allocation { name, owner: String::new(), hosts });
        }
        return Ok(Answer::Listing(listing));
    }
    let database = Database::begin(directory)?;
    let answer = change(&database, &database.listing()?, request)?;
    database.commit().map(|()| answer)
}

fn change(database: &Database, listing: &Listing, request: Request) -> database::Result<Answer> {
    let user = podrun_devices::user_name();
    let check_owner = |kind: &str, name: &str, owner: &str, is_forced: bool| {
        let why = format!(
            "{kind} {name} belongs to {owner}; ask them, or use `podrun partition` with --force"
        );
        (is_forced || owner == user).then_some(()).ok_or(Refusal(why))
    };
    let owned = |Target { name, id, is_forced }: Target| {
        let partition = listing.partition(&name).map_err(Refusal)?;
        if partition.id != id {
            return Err(Refusal(format!(
                "partition {name} has just been made anew; look at it again"
            )));
        }
        check_owner("partition", &name, &partition.owner, is_forced).map(|()| partition.clone())
    };
    let fill = |mut partition: Partition, options: Options| -> database::Result<Answer> {
        let others: Vec<_> =
            listing.partitions.iter().filter(|one| one.name != partition.name).collect();
        let (parts, warning) =
            choice::choose(&options, &others, &partition.parts).map_err(Refusal)?;
        partition.parts = parts;
        database.put_partition(&partition)?;
        Ok(Answer::Change(Box::new(Change { partition, warning })))
    };
    let taken = |kind: &str, name: &str, owner: &str| {
        Err(Refusal(format!("{owner} has {kind} called {name} already; choose another name"))
            .into())
    };
    match request {
        Request::List => {}
        Request::Create { name, allocation, is_reconfigurable, options } => {
            if let Ok(present) = listing.partition(&name) {
                return taken("a partition", &name, &present.owner);
            }
            let id = format!("partition-{:016x}", podrun_net::random_id()?);
            let (owner, created) = (user.clone(), SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
            let parts = Vec::new();
            return fill(
                Partition { name, id, owner, allocation, is_reconfigurable, created, parts },
                options,
            );
        }
        Request::Resize { target, allocation, options } => {
            return fill(Partition { allocation, ..owned(target)? }, options);
        }
        Request::CheckOwner(target) => drop(owned(target)?),
        Request::Remove(target) => database.remove_partition(&owned(target)?.name)?,
        Request::CreateAllocation { name, hosts } => match listing.allocation(&name) {
            Ok(present) => return taken("an allocation", &name, &present.owner),
            Err(_) => database.add_allocation(&Allocation { name, owner: user.clone(), hosts })?,
        },
        Request::RemoveAllocation { name, is_forced } => {
            let allocation = listing.allocation(&name).map_err(Refusal)?;
            check_owner("allocation", &name, &allocation.owner, is_forced)?;
            let from_it = |one: &&Partition| one.allocation.as_ref() == Some(&name);
            if let Some(partition) = listing.partitions.iter().find(from_it) {
                let why = format!("partition {} comes from it; remove that first", partition.name);
                return Err(Refusal(why).into());
            }
            database.remove_allocation(&name)?;
        }
    }
    Ok(Answer::Done)
}
