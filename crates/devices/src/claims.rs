//! Host-wide claims on devices, between jobs of any user.
//!
//! A claim is the name of an abstract Unix socket that accepts no connections. It needs no file
//! that all users can write, and the kernel frees it however its process ends. A second name says
//! who holds it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::{env, fs, io};

use podrun_layout::ranges;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, socket_with};
use serde::{Deserialize, Serialize};

/// Jobs with different values do not see each other's claims. It is for tests that run at once.
const SCOPE: &str = "PODRUN_CLAIM_SCOPE";
const CORES: &str = "cores=";
/// An abstract socket's name has at most 107 bytes, which the key and the user's name share.
const MAX_KEY_BYTES: usize = 56;
const MAX_USER_BYTES: usize = 24;
/// The kernel's limit for an affinity mask.
const MAX_CORE: usize = 1024;

/// What one job wants on one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ClaimRequest {
    /// The UUIDs of GPUs and the ids of partitions, each of which only one job can have.
    pub exclusive: Vec<String>,
    /// The cores that the job keeps busy. Other jobs avoid them if they can.
    pub cores: Vec<usize>,
}

/// What jobs hold on one host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CurrentClaims {
    holders: BTreeMap<String, String>,
    /// The cores that they keep busy.
    pub cores: BTreeSet<usize>,
}

impl CurrentClaims {
    /// Reads the current claims from `/proc/net/unix`.
    pub fn read() -> Self {
        let (mut held, prefix) = (Self::default(), format!(" @{}", prefix()));
        let existing = |run: RangeInclusive<usize>| run.take_while(|&core| core < MAX_CORE);
        let table = fs::read("/proc/net/unix").unwrap_or_default();
        for line in String::from_utf8_lossy(&table).lines() {
            let Some((_, name)) = line.split_once(&prefix) else { continue };
            let [key, user, pid] = name.split('/').collect::<Vec<_>>()[..] else { continue };
            match key.strip_prefix(CORES).and_then(ranges::parse) {
                Some(runs) => held.cores.extend(runs.into_iter().flat_map(existing)),
                None => {
                    let holder = format!("{} (process {})", sanitize(user), sanitize(pid));
                    held.holders.insert(key.into(), holder);
                }
            }
        }
        held
    }

    /// Counts what a job has got by `own` as free.
    pub fn leave_out(&mut self, own: &ClaimRequest) {
        own.exclusive.iter().for_each(|name| _ = self.holders.remove(&key(name)));
        self.cores.retain(|core| !own.cores.contains(core));
    }

    /// Who has the GPU or the partition `name`.
    pub fn holder(&self, name: &str) -> Option<&str> {
        self.holders.get(&key(name)).map(String::as_str)
    }
}

/// The claims of one job. Dropping them releases them.
#[derive(Default)]
pub struct Claims(Vec<OwnedFd>);

impl Claims {
    /// Takes all of `wanted` for the process `pid`, or else nothing, and returns what is held.
    pub fn take(wanted: &ClaimRequest, pid: u32) -> io::Result<Result<Self, CurrentClaims>> {
        let mut claims = Self::default();
        for name in &wanted.exclusive {
            if !claims.add(&key(name))? {
                drop(claims);
                let mut held = CurrentClaims::read();
                held.holders.entry(key(name)).or_insert_with(|| "another job".into());
                return Ok(Err(held));
            }
        }
        let mut user = sanitize(&crate::user_name());
        user.truncate(MAX_USER_BYTES);
        let runs: Vec<_> = wanted.cores.chunk_by(|a, b| a + 1 == *b).collect();
        let of_cores =
            runs.chunks(4).map(|some| format!("{CORES}{}", ranges::format(some.concat())));
        for key in wanted.exclusive.iter().map(|name| key(name)).chain(of_cores) {
            claims.add(&format!("{key}/{user}/{pid}"))?;
        }
        Ok(Ok(claims))
    }

    /// Binds `name`. Returns false if it is taken.
    fn add(&mut self, name: &str) -> io::Result<bool> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        match bind(&socket, &SocketAddrUnix::new_abstract_name((prefix() + name).as_bytes())?) {
            Err(Errno::ADDRINUSE) => return Ok(false),
            bound => bound?,
        }
        self.0.push(socket);
        Ok(true)
    }
}

fn prefix() -> String {
    let scope = env::var_os(SCOPE).unwrap_or_default();
    format!("podrun-{:08x}/", crc32fast::hash(scope.as_encoded_bytes()))
}

/// Shortens `name` to its end, which is where two long names differ.
fn key(name: &str) -> String {
    let name = sanitize(name);
    name[name.len().saturating_sub(MAX_KEY_BYTES)..].into()
}

/// Any user can bind any name, so this removes the characters that could affect a terminal.
fn sanitize(text: &str) -> String {
    text.replace(|one: char| !(one.is_ascii_alphanumeric() || "-_.@".contains(one)), "_")
}
