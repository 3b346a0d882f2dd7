//! Run records: a private folder for each job, with what it ran, how it ended, and what it wrote.

mod files;
mod git;
mod log;
mod log_filter;
mod metrics;
mod record;
mod recorder;
mod secrets;
mod spikes;
mod store;
mod time_split;

pub use files::{from_versioned, read_json};
pub use log::{Log, LogReader};
pub use log_filter::LogFilter;
pub use metrics::MetricsLine;
pub use record::{
    Extent, InstanceUsage, JobEnding, Record, RecordedLayout, Recovery, Resize, Stretch,
};
pub use recorder::Recorder;
pub use secrets::without_secrets;
pub use store::{RecordDir, RecordStore, home};
pub use time_split::{InstanceTimes, PartSecs, Straggler, TIME_PARTS, TimeSplit, run_split};
