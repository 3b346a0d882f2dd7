//! What a resize needs beside the job: the command's socket, the layout that it asks for, the check
//! of that layout, and the times at which lost hosts are tried again.
//!
//! `job/attempt/resize.rs` leads a resize up to the save, and `job/switch.rs` from there on.

pub(crate) mod check;
pub(crate) mod returns;
pub(crate) mod socket;
pub(crate) mod target;

pub use check::serve as serve_check;
pub use socket::ResizeRequest;
