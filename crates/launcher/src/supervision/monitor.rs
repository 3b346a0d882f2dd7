//! Keeps asking the agents for samples: for the stall detector, and for `podrun status`.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use podrun_layout::Instance;
use podrun_protocol::{AgentCommand, Sample, SamplePurpose};
use podrun_record::TimeSplit;
use podrun_rendezvous::InstanceStatus;

use super::pace::{self, StragglerWatch};
use super::stall::{Finding, StallDetector};
use super::status::JobView;
use crate::agents::Agents;
use crate::spec::Limits;

/// After this long without its answer, a sample is taken to hang with the job.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(30);
/// After the first of these times without progress, the hosts check that they reach each other.
/// They repeat that at the second.
const LINK_CHECKS: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));
/// Rates are measured over one to two of these windows.
const RATE_WINDOW: Duration = Duration::from_secs(5);

pub(crate) struct Monitor {
    pub stalls: StallDetector,
    /// The last window, with the first instance's status after it, until it is recorded.
    pub stretch: Option<(InstanceStatus, TimeSplit)>,
    pub stragglers: StragglerWatch,
    last_tick: Instant,
    /// How long the open request for samples has been unanswered.
    sampling: Duration,
    /// By purpose: the agents that have yet to answer, and the samples of those that have.
    open: HashMap<SamplePurpose, (BTreeSet<usize>, Vec<Sample>)>,
    /// Two earlier samples, the older first.
    history: VecDeque<(Instant, Vec<Sample>)>,
    peaks: HashMap<Instance, u64>,
    status_clients: Vec<UnixStream>,
    next_link_check: Instant,
}

impl Monitor {
    pub fn new(limits: &Limits) -> Self {
        let now = Instant::now();
        Self {
            stalls: StallDetector::new(limits.stall_warning, limits.stall_timeout),
            stretch: None,
            stragglers: StragglerWatch::default(),
            last_tick: now,
            sampling: Duration::ZERO,
            open: HashMap::new(),
            history: VecDeque::from([(now, Vec::new()), (now, Vec::new())]),
            peaks: HashMap::new(),
            status_clients: Vec::new(),
            next_link_check: now,
        }
    }

    pub fn next_tick(&self) -> Instant {
        self.last_tick + self.stalls.period()
    }

    pub fn tick(&mut self, agents: &Agents) -> Option<Finding> {
        let period = self.stalls.period();
        self.last_tick = Instant::now();
        self.stalls.pass(period);
        if agents.all.len() > 1
            && self.stalls.without_progress() >= LINK_CHECKS.0
            && self.next_link_check <= self.last_tick
        {
            self.next_link_check = self.last_tick + LINK_CHECKS.1;
            agents.send_to_all(&AgentCommand::CheckReachability);
        }
        self.sampling += period;
        if self.request(agents, SamplePurpose::StallCheck, self.stalls.wants_stacks()) {
            self.sampling = Duration::ZERO;
        }
        (self.sampling > SAMPLE_TIMEOUT).then(|| self.stalls.observe_nothing())?
    }

    pub fn request_status(&mut self, agents: &Agents, client: UnixStream) {
        self.status_clients.push(client);
        self.request(agents, SamplePurpose::StatusCommand, true);
    }

    /// Returns false if the last such request is still open.
    fn request(&mut self, agents: &Agents, purpose: SamplePurpose, with_stacks: bool) -> bool {
        let is_new = !self.open.contains_key(&purpose);
        if is_new {
            self.open.insert(purpose, (agents.live().into_iter().collect(), Vec::new()));
            agents.send_to_all(&AgentCommand::Sample { purpose, with_stacks });
        }
        is_new
    }

    /// Stops waiting for an agent that will answer no more.
    pub fn forget(&mut self, host: usize) -> Option<Finding> {
        self.add_samples(host, SamplePurpose::StatusCommand, Vec::new());
        self.add_samples(host, SamplePurpose::StallCheck, Vec::new())
    }

    pub fn add_samples(
        &mut self,
        host: usize,
        purpose: SamplePurpose,
        of_host: Vec<Sample>,
    ) -> Option<Finding> {
        of_host.iter().for_each(|sample| self.note_memory(sample.instance, sample.memory_bytes));
        let (awaited, so_far) = self.open.get_mut(&purpose)?;
        so_far.extend(of_host);
        if !awaited.remove(&host) || !awaited.is_empty() {
            return None;
        }
        let (_, mut samples) = self.open.remove(&purpose)?;
        samples.sort_by_key(|sample| sample.instance);
        if purpose == SamplePurpose::StatusCommand {
            let (then, before) = &self.history[0];
            JobView::new(before, &samples, then.elapsed())
                .send(std::mem::take(&mut self.status_clients));
            return None;
        }
        if self.history[1].0.elapsed() + self.stalls.period() / 2 >= RATE_WINDOW {
            let status =
                samples.iter().find_map(|one| one.status.clone().filter(|it| it.phases.is_some()));
            self.stretch = status.map(|status| (status, pace::split(&self.history[1].1, &samples)));
            self.history.pop_front();
            self.history.push_back((Instant::now(), samples.clone()));
        }
        // Before the instances have started, and after they have ended, nothing can stall.
        (!samples.is_empty()).then(|| self.stalls.observe(samples))?
    }

    pub fn note_memory(&mut self, instance: Instance, bytes: u64) {
        let peak = self.peaks.entry(instance).or_default();
        *peak = bytes.max(*peak);
    }

    pub fn peak_memory_bytes(&self, instance: Instance) -> u64 {
        self.peaks.get(&instance).copied().unwrap_or(0)
    }
}
