//! Connections between hosts that admit one job only.
//!
//! A [`Listener`] listens, and [`connect`] connects. Both sides prove that they have the job's [`Key`],
//! by a Noise handshake, and get a [`SecureStream`]. Tensors then travel under a [`Cipher`].

mod cipher;
mod connect;
mod key;
mod listener;
mod machine;
pub mod message;
mod ports;
mod stream;
mod subnet;

pub use cipher::{Cipher, Secret, Tag, Tampered};
pub use connect::{ConnectError, connect, connect_to_all, connect_to_any, describe_errors, retry};
pub use key::{Key, random_bytes, random_id};
pub use listener::Listener;
pub use machine::{
    Interface, addresses, host_name, interfaces, is_this_host, network_id, raise_open_file_limit,
};
pub use ports::{PortClaim, PortRange};
pub use stream::{Reader, SecureStream, Writer};
pub use subnet::Subnets;
