//! The shared-memory transport. All reads and writes of another process's memory are in here.

mod buffer;
mod channel;
mod endpoint;
mod home;
mod rings;
mod store;
mod yielding;

pub use buffer::SharedBuffer;
pub(crate) use buffer::SharedRange;
pub(crate) use channel::{Channel, Exchange, INLINE_BYTES, MAILBOX_BYTES};
pub(crate) use endpoint::{CHECK_INTERVAL, Endpoint};
pub(crate) use rings::{PACKET_BYTES, Rings};
pub(crate) use store::{GradientStore, SlotWriter, StepId, StoreLayout, StripeReader};
