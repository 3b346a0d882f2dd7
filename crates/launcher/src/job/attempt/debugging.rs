//! Gives the user's input to the instances that are at a debugger's prompt, one at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_protocol::{AgentCommand, DebuggerEvent};

use super::state::Attempt;

/// After `next` or `step`, an instance that is back at its prompt within this time keeps its turn.
const RETURN_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Debugging {
    /// Each with its host's id.
    waiting: VecDeque<(Instance, usize)>,
    /// Who has the turn, and since when it has been away from its prompt.
    turn: Option<(Instance, Option<Instant>)>,
}

impl Attempt<'_> {
    pub(super) fn on_debugger(&mut self, host: usize, instance: Instance, event: DebuggerEvent) {
        let Debugging { waiting, turn } = &mut self.debugging;
        let has_turn = turn.is_some_and(|(holder, _)| holder == instance);
        match event {
            DebuggerEvent::WantsTurn if has_turn => {
                waiting.push_front((instance, host));
                *turn = None;
            }
            DebuggerEvent::WantsTurn => waiting.push_back((instance, host)),
            DebuggerEvent::WantsInput => {
                self.terminal.take_back();
                if let Some(link) = self.agents.all[host].link.clone() {
                    self.job.stdin.allow_debugger(link, instance);
                }
            }
            DebuggerEvent::EndsTurn if has_turn => *turn = Some((instance, Some(Instant::now()))),
            DebuggerEvent::EndsTurn => waiting.retain(|&(other, _)| other != instance),
        }
        self.pass_turn_on();
    }

    /// Call it now and then.
    pub(super) fn pass_turn_on(&mut self) {
        let Debugging { waiting, turn } = &mut self.debugging;
        let is_free =
            turn.is_none_or(|(_, left)| left.is_some_and(|time| time.elapsed() > RETURN_TIME));
        if let Some((instance, host)) = is_free.then(|| waiting.pop_front()).flatten() {
            *turn = Some((instance, None));
            self.printer.let_prompt(instance);
            self.agents.send(host, &AgentCommand::DebuggerInput(instance, vec![0]));
        }
    }
}
