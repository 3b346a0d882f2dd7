//! Keeps a stream to each host's pod: gives it the bundle and each hand-over, or takes them from it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use podrun_console::Error;
use podrun_net::{SecureStream, message};
use podrun_protocol::pods::{Backoff, HostRequest, host_name};

use super::state::{Pod, State};
use crate::messages::{Bundle, Control, HandOver, PING_INTERVAL, SILENCE_TIMEOUT};

/// Returns how many hosts' pods there may be.
pub(super) fn count(pod: &Pod, state: &State) -> usize {
    let now = state.hand_over.progress.as_ref().map(|progress| progress.hosts.len());
    now.unwrap_or(pod.settings.num_hosts).max(state.wanted_hosts)
}

/// Returns once the job is over.
pub(super) fn control(pod: &Pod, index: usize) {
    let (name, mut backoff) = (host_name(&pod.settings.name, index), Backoff::default());
    // A name that is looked up before its pod exists may stay unknown for half a minute.
    let is_wanted = |state: &State| state.is_over || index < count(pod, state);
    while !pod.wait_until(Duration::MAX, is_wanted).is_over {
        if let Ok(mut stream) = pod.settings.connect(&name, &HostRequest::Control) {
            let _ = serve(pod, index, &mut stream);
            if pod.change(|state| state.controlled.remove(&index)) {
                backoff = Backoff::default();
            }
        }
        backoff.sleep();
    }
}

fn serve(pod: &Pod, index: usize, stream: &mut SecureStream) -> io::Result<()> {
    stream.socket().set_read_timeout(Some(SILENCE_TIMEOUT))?;
    stream.socket().set_write_timeout(Some(SILENCE_TIMEOUT))?;
    let held: Option<HandOver> = message::receive(&mut stream.reader)?;
    let mut serial = held.as_ref().map(|held| held.serial);
    if held.is_some() && pod.state().bundle.is_none() {
        message::send(&mut stream.writer, &Control::GiveBundle)?;
        let bundle = Arc::new(Bundle::receive(&mut stream.reader)?);
        pod.change(|state| _ = state.bundle.get_or_insert(bundle));
        message::receive::<Result<(), String>>(&mut stream.reader)?.map_err(io::Error::other)?;
    }
    pod.change(|state| {
        state.controlled.insert(index);
        state.has_met_new_host |= held.is_none();
        state.may_launch |= held.is_some();
        state.take_newer(held);
    });
    loop {
        let is_behind =
            |state: &State| state.bundle.is_some() && serial < Some(state.hand_over.serial);
        let state = pod.wait_until(5 * PING_INTERVAL, |state| state.is_over || is_behind(state));
        let (command, bundle) = match (is_behind(&state), serial) {
            _ if state.is_over => (Control::End, None),
            (true, None) => (Control::TakeBundle(state.hand_over.clone()), state.bundle.clone()),
            (true, Some(_)) => (Control::Keep(state.hand_over.clone()), None),
            (false, _) => (Control::Ping, None),
        };
        serial = if is_behind(&state) { Some(state.hand_over.serial) } else { serial };
        drop(state);
        message::send(&mut stream.writer, &command)?;
        bundle.iter().try_for_each(|bundle| bundle.send(&mut stream.writer))?;
        if let Err(why) = message::receive::<Result<(), String>>(&mut stream.reader)? {
            let host = host_name(&pod.settings.name, index);
            let cause = format!("--sync cannot write the files on host {host}: {why}");
            pod.change(|state| state.fail(Error::new(cause)));
        }
        if matches!(command, Control::End) {
            return Ok(());
        }
    }
}
