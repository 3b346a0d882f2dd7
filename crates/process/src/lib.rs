//! Linux's processes, signals and local sockets, as the launcher and the agent both use them.

pub mod child;
mod exit;
mod handle;
pub mod launchers;
pub mod memory_file;
mod poll;
pub mod signals;
pub mod subreaper;
pub mod user_socket;

pub use exit::ExitReason;
pub use handle::Handle;
pub use poll::readable;
