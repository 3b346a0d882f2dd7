//! The shared-memory transport. All reads and writes of another process's memory are in here.

mod board;
mod buffer;
mod channel;
mod endpoint;
mod gauges;
mod mapping;
mod store;
mod yielding;

pub(crate) use board::Board;
pub(crate) use buffer::Loan;
pub use buffer::SharedBuffer;
pub(crate) use channel::{Channel, Exchange, INLINE_BYTES, MAILBOX_BYTES};
pub(crate) use endpoint::{CHECK_INTERVAL, Endpoint};
pub use gauges::{Gauges, Standing};
pub(crate) use mapping::create_segment;
pub(crate) use store::{Desk, Geometry, Harvest, StepId, Store};
