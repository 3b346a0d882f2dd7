//! Asks hosts what they have and what jobs hold there, without a job.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use podrun_devices::claims::{Held, Wanted};
use podrun_layout::Inventory;
use podrun_layout::hosts::{ListedHost, Slots};
use podrun_net::{Key, message};
use serde::{Deserialize, Serialize};

use crate::inbox::Inbox;
use crate::protocol::{Offer, Order};
use crate::setup::{Setup, cannot_start};
use crate::{Engine, HostChoice, Hosts, Kind, Outcome, Program, is_here, roles, wording};

/// What a host has said.
#[derive(Serialize, Deserialize)]
pub struct HostState {
    /// Under the name that the host gives itself.
    pub inventory: Inventory,
    /// By running jobs.
    pub held: Held,
    /// Why it may have GPUs that it does not offer.
    pub warning: Option<String>,
}

/// What the hosts have said, in their order.
#[derive(Serialize, Deserialize)]
pub struct Inspection {
    /// One for each.
    pub hosts: Vec<HostState>,
    /// The processes that a reset has ended. `None` if there was none, or a job is in its way.
    pub ended: Option<usize>,
}

type Question = (Vec<String>, Option<String>, Duration);

/// With `reset`, it also ends what dead jobs have left on the partition with that id.
///
/// A child does it, since that takes over its process's signals.
pub fn inspect(
    hosts: &[String],
    reset: Option<&str>,
    patience: Duration,
) -> Result<Inspection, Outcome> {
    let question: Question = (hosts.into(), reset.map(Into::into), patience);
    let ask = || {
        let mut command = roles::ourselves("inspector");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        child.stdin.take().map(|stdin| message::send(stdin, &question)).transpose()?;
        message::receive(&child.wait_with_output()?.stdout[..])
    };
    ask().map_err(|error| Outcome::failure(1, format!("cannot ask the hosts: {error}")))?
}

pub(crate) fn serve() -> io::Result<()> {
    let question: Question = message::receive(io::stdin())?;
    let answer = answer(&question).map_err(|failure| match failure.kind {
        Kind::TimeLimit => {
            let others: Vec<_> =
                question.0.iter().map(|one| &**one).filter(|one| !is_here(one)).collect();
            let (hosts, time) = (wording::named(&others), humantime::format_duration(question.2));
            let fix = "check with `podrun doctor`, or allow more time";
            Outcome::failure(1, format!("{hosts} took longer than {time} to answer; {fix}"))
        }
        _ => failure,
    });
    message::send(io::stdout(), &answer).and_then(|()| io::stdout().flush())
}

fn answer((names, reset, patience): &Question) -> Result<Inspection, Outcome> {
    let listed =
        names.iter().map(|name| ListedHost { name: name.clone(), slots: Slots::default() });
    let choice = HostChoice {
        listed: Some(listed.collect()),
        engine: Some(Engine::Ssh),
        ..HostChoice::default()
    };
    let (hosts, inbox) = (Hosts::choose(choice)?, Inbox::open().map_err(cannot_start)?);
    // So that no host needs our working directory.
    let ourselves = Program { is_podrun: true, ..Program::default() };
    let end_of_time = Instant::now().checked_add(*patience);
    let setup = Setup { program: Some(&ourselves), end_of_time, ..Setup::new(&hosts, &inbox) };
    let (mut agents, answers) = setup.survey(Key::random().map_err(cannot_start)?, 0)?;
    let (mut offers, mut ended) = (answers.given, None);
    if let Some(id) =
        reset.as_ref().filter(|id| offers.iter().all(|(_, one)| one.held.holder(id).is_none()))
    {
        let wanted = Wanted { exclusive: vec![id.clone()], cores: Vec::new() };
        let order = |_| Order::Claim(wanted.clone(), Some(id.clone()));
        ended = setup.order_claims(&mut agents, &mut offers, order)?;
        setup.order_claims(&mut agents, &mut offers, |_| Order::Look)?;
    }
    let states = offers.into_iter().map(|(_, Offer { inventory, held, warning, .. })| HostState {
        inventory,
        held,
        warning,
    });
    Ok(Inspection { hosts: states.collect(), ended })
}
