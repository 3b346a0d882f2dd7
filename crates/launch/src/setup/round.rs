//! Waits for one answer from each agent, before the job has begun.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::agents::{self, Agents, Heard};
use crate::inbox::{Inbox, Message};
use crate::protocol::News;
use crate::signals::SUSPENDING;
use crate::status::View;
use crate::{Outcome, speech, supervisor, wording};

/// Heartbeats in which no awaited host gets any further. A suspension thus does not count.
const PATIENCE: u32 = 60;
/// The same, once only hosts are awaited that were lost before.
const PATIENCE_WITH_THE_LOST: u32 = 3;
const PATIENCE_WITHOUT_A_WORD: u32 = 10;
const POLL: Duration = Duration::from_millis(50);

/// By the agents' indices, in order.
pub(crate) struct Answers<T> {
    pub given: Vec<(usize, T)>,
    /// These agents are dismissed.
    pub failed: Vec<(usize, Outcome)>,
}

pub(crate) struct Round<'a> {
    pub inbox: &'a Inbox,
    /// One more failure than this is the failure of the round.
    pub tolerated: usize,
    pub is_doubtful: &'a [bool],
    /// In a restart, the fewest hosts that will do.
    pub least: Option<usize>,
    pub end_of_time: Option<Instant>,
}

impl Round<'_> {
    /// Awaits `only` that agent, or all. `greet` is called for each one that links.
    pub fn collect<T>(
        &self,
        agents: &mut Agents,
        only: Option<usize>,
        greet: impl Fn(&Agents, usize),
        mut pick: impl FnMut(usize, News) -> Option<T>,
    ) -> Result<Answers<T>, Outcome> {
        let mut awaited: BTreeSet<_> =
            only.map_or_else(|| agents.live(), |index| vec![index]).into_iter().collect();
        let mut answers = Answers { given: Vec::new(), failed: Vec::new() };
        let mut idle_beats = 0;
        while let Some(&first) = awaited.first() {
            if agents.next_beat <= Instant::now() {
                agents.beat();
                idle_beats += 1;
                if idle_beats == PATIENCE_WITHOUT_A_WORD {
                    let names: Vec<_> =
                        awaited.iter().map(|&index| &*agents.all[index].name).collect();
                    speech::say(&format!("podrun: still waiting for {}\n", wording::named(&names)));
                }
            }
            let (index, failure) = match self.next(agents)? {
                Some((_, Heard::News(News::Alive))) => continue,
                Some((index, heard)) => {
                    idle_beats = 0;
                    match heard {
                        Heard::Progress => continue,
                        Heard::Linked(link) => {
                            agents.link(index, link);
                            greet(agents, index);
                            continue;
                        }
                        Heard::Gone(why) => (index, agents.loss(index, why)),
                        Heard::News(News::AgentDied(status)) => {
                            (index, agents::agent_died(&agents.all[index].name, status))
                        }
                        Heard::News(News::Signalled(signal)) => {
                            return Err(supervisor::stopped_by(signal));
                        }
                        Heard::News(News::Finished { failure, .. }) => {
                            (index, agents.placed(index, failure.unwrap_or_default()))
                        }
                        Heard::News(news) => {
                            let answer = pick(index, news).filter(|_| awaited.remove(&index));
                            answers.given.extend(answer.map(|answer| (index, answer)));
                            continue;
                        }
                    }
                }
                None => match awaited.iter().find(|&&index| agents.will_never_link(index)) {
                    Some(&index) => (index, agents.loss(index, None)),
                    None if idle_beats <= self.patience(&awaited, answers.failed.len()) => continue,
                    None => (first, agents.loss(first, Some("it does not answer".into()))),
                },
            };
            agents.abandon(index);
            awaited.remove(&index);
            answers.given.retain(|&(other, _)| other != index);
            if answers.failed.len() == self.tolerated {
                return Err(self.one_too_many(failure));
            }
            answers.failed.push((index, failure));
        }
        answers.given.sort_by_key(|&(index, _)| index);
        answers.failed.sort_by_key(|&(index, _)| index);
        Ok(answers)
    }

    /// Lets `time` pass, and keeps the agents alive.
    pub fn pause(&self, agents: &mut Agents, time: Duration) -> Result<(), Outcome> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            if agents.next_beat <= Instant::now() {
                agents.beat();
            }
            match self.next(agents)? {
                Some((index, Heard::Gone(why))) => return Err(agents.loss(index, why)),
                Some((index, Heard::News(News::AgentDied(status)))) => {
                    return Err(agents::agent_died(&agents.all[index].name, status));
                }
                Some((_, Heard::News(News::Signalled(signal)))) => {
                    return Err(supervisor::stopped_by(signal));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn one_too_many(&self, mut failure: Outcome) -> Outcome {
        if let Some(least @ 2..) = self.least.filter(|_| failure.cause.is_some()) {
            failure.details.push(format!(
                "podrun: no restart: fewer than {least} hosts are left (--min-hosts)"
            ));
        }
        failure
    }

    fn patience(&self, awaited: &BTreeSet<usize>, failures: usize) -> u32 {
        let are_doubtful = awaited.iter().all(|&index| self.is_doubtful.get(index) == Some(&true));
        if are_doubtful && failures + awaited.len() <= self.tolerated {
            PATIENCE_WITH_THE_LOST
        } else {
            PATIENCE
        }
    }

    /// `None` if no agent has spoken.
    fn next(&self, agents: &Agents) -> Result<Option<(usize, Heard)>, Outcome> {
        if self.end_of_time.is_some_and(|end| end <= Instant::now()) {
            return Err(supervisor::out_of_time());
        }
        let Ok(message) = self.inbox.messages.recv_timeout(POLL) else { return Ok(None) };
        match agents.sort(message) {
            Ok(heard) => return Ok(heard),
            Err(Message::Signal(signal)) if SUSPENDING.contains(&signal) => agents.suspend(),
            Err(Message::Signal(signal)) => return Err(supervisor::stopped_by(signal)),
            Err(Message::Asked(asker)) => View::default().send(vec![asker]),
            Err(_) => {}
        }
        Ok(None)
    }
}
