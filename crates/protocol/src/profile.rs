//! The messages of `podrun profile`, between the launcher and its agents.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use podrun_layout::Instance;
use podrun_rendezvous::TraceEvent;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum ProfileCommand {
    /// Answered with [`ProfileEvent::Begun`].
    Begin,
    /// Send what lies between these counts of steps, once they have passed or the time is up.
    Collect(Range<u64>, Duration),
}

#[derive(Serialize, Deserialize)]
pub enum ProfileEvent {
    /// `step` is the host's highest count, if an instance has joined. `now` is by its own clock.
    Begun {
        step: Option<u64>,
        now: SystemTime,
    },
    Trace(InstanceTrace),
    Ended,
}

#[derive(Serialize, Deserialize)]
pub struct InstanceTrace {
    pub instance: Instance,
    /// The launcher fills it in.
    pub host: String,
    /// Their times are nanoseconds since 1970.
    pub events: Vec<TraceEvent>,
    /// Whether the recording has ended for lack of room.
    pub is_full: bool,
    /// Whether the program has ended meanwhile.
    pub has_left: bool,
}
