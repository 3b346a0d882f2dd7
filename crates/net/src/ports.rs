//! Chooses the TCP ports on which a job listens.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::str::FromStr;
use std::{fmt, io};

use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, getsockname, socket_with, sockopt,
};
use serde::{Deserialize, Serialize};

const TRIES: usize = 100;

/// The ports that a firewall lets through, such as `20000-20100`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PortRange {
    first: u16,
    last: u16,
}

impl PortRange {
    /// Its lowest port.
    pub fn first(self) -> u16 {
        self.first
    }

    /// Its first port past the middle, and the number of ports from there on.
    pub fn upper_half(self) -> (u16, u16) {
        let count = (self.last - self.first).div_ceil(2);
        (self.last - (count - 1), count)
    }

    /// The range that `PODRUN_PORTS` names, whose `text` is given.
    pub fn of_variable(text: Option<String>) -> Result<Option<Self>, String> {
        text.map(|text| text.parse()).transpose().map_err(|why| format!("PODRUN_PORTS: {why}"))
    }

    /// All its ports, from the one that `start` picks on.
    pub fn cycle_from(self, start: usize) -> impl Iterator<Item = u16> {
        let all = self.first..=self.last;
        all.clone().cycle().skip(start % all.len()).take(all.len())
    }
}

impl FromStr for PortRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(first, last): (&str, &str)| {
            Some(Self { first: first.trim().parse().ok()?, last: last.trim().parse().ok()? })
        };
        let range = text.split_once(['-', ':']).and_then(parse);
        range
            .filter(|range| (1024..range.last).contains(&range.first))
            .ok_or("give two ports from 1024 to 65535, the lower one first, such as 20000-20100")
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.first, self.last)
    }
}

/// A free port. Other podrun jobs keep off it for as long as this is held.
///
/// The port itself cannot be held, since another program may have to bind it. So the claim is the
/// name of a Unix socket, which accepts no connections.
pub struct PortClaim {
    /// The port's number.
    pub port: u16,
    _name: OwnedFd,
}

impl PortClaim {
    /// Claims a port in `range`, or any.
    pub fn new(range: Option<PortRange>) -> io::Result<Self> {
        let stream = |family| socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None);
        let claim = stream(AddressFamily::UNIX)?;
        let candidates: Vec<_> = range.map_or(vec![0; TRIES], |it| it.cycle_from(0).collect());
        for candidate in candidates {
            let probe = stream(AddressFamily::INET)?;
            // The connections of a job that has just ended do not keep its ports from the next.
            sockopt::set_socket_reuseaddr(&probe, candidate != 0)?;
            if bind(&probe, &SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, candidate)).is_err() {
                continue;
            }
            let port = SocketAddrV4::try_from(getsockname(&probe)?)?.port();
            let name = SocketAddrUnix::new_abstract_name(format!("podrun-port-{port}").as_bytes())?;
            if bind(&claim, &name).is_ok() {
                return Ok(Self { port, _name: claim });
            }
        }
        Err(io::Error::other(match range {
            Some(range) => format!("all of the ports {range} are taken; give a wider range"),
            None => "other jobs have claimed every free port that was tried".into(),
        }))
    }
}
