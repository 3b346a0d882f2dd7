//! The control plane between a host's agent and its instances.
//!
//! An instance joins its job, and gets shared memory, from the agent's [`Server`]. It asks through
//! a Unix socket, since it need not be the agent's child and may have lost inherited descriptors.
//! A request is one datagram, which carries a socket for the reply. So the server holds no
//! connections, and a silent client cannot block it. It answers only its own user, as the kernel
//! reports it, and only with the job's key, which travels in the environment.
//!
//! After joining, an instance publishes its progress and its failure in the [`StatusTable`]. The
//! [`Router`] hands it the TCP connections that come from other hosts.

mod address;
mod attempt;
mod audit;
mod client;
mod counters;
pub mod datagram;
pub mod mapping;
mod members;
mod messages;
mod network;
mod phases;
mod processor;
mod regrouping;
mod router;
mod server;
mod status_table;
mod trace;

pub use address::Address;
pub use attempt::AttemptInfo;
pub use audit::AuditReport;
pub use client::Client;
pub use counters::{Counters, GroupNews, InstanceStatus, SharedText};
pub use messages::Report;
pub use network::{
    MPI_LIBRARY, Network, NetworkHost, Transport, TransportConfig, mpi_library_beside,
};
pub use phases::{Phase, PhaseTimes, now as monotonic_nanos};
pub use processor::{InstructionSet, Simd, processor};
pub use regrouping::{NewGroup, Purpose, Seat, Wish};
pub use router::{Caller, Hello, Router, measure_bandwidth};
pub use server::Server;
pub use status_table::{CallWords, InstanceFailure, StatusTable};
pub use trace::{Activity, MAX_TRACE_EVENTS, Trace, TraceEvent};
