//! Connections between hosts that admit one job only.
//!
//! A [`Door`] listens, and [`knock`] connects. Both sides prove that they have the job's [`Key`],
//! by a Noise handshake, and get a [`Secure`] stream.

mod door;
mod key;
mod knock;
mod machine;
pub mod message;
mod secure;
mod subnet;

pub use door::Door;
pub use key::{Key, random_bytes, random_id};
pub use knock::{Refusal, describe, keep_trying, knock, knock_on_all, knock_on_any};
pub use machine::{Interface, addresses, host_name, interfaces, make_room_for_files, network_id};
pub use secure::{Reader, Secure, Writer};
pub use subnet::Subnets;
