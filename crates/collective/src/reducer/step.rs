//! One step of the gradient sums, from the first contribution to the result.
//!
//! A replica that completes a parameter goes on to combine those of its buckets that all have
//! completed, and `finish` does what is left. In a job that spans hosts, each stripe's
//! [`ProgressThread`] does the combining as the pieces travel.

use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::thread;

use podrun_layout::{Replica, Shape};
use podrun_log::debug;
use podrun_rendezvous::{Activity, Phase};

use super::inter_host_reduce::InterHostReduce;
use super::progress_thread::ProgressThread;
use super::{GradientReducer, Sums, replicas_of};
use crate::call::{Call, CallKind};
use crate::element::Float;
use crate::error::{Error, Result};
use crate::group::reject;
use crate::schedule::{Addition, Part, Schedule};
use crate::shm::{Exchange, GradientStore, SlotWriter, StepId};

/// With fewer buckets left for each replica, starting threads costs more than it saves.
const BUCKETS_PER_THREAD: usize = 4;

/// A step that is taking contributions. Replicas may call it from their threads at once.
///
/// To drop it unfinished fails the job on all instances, if there are several.
#[must_use = "the other instances wait for `finish`"]
pub struct Step<'a, T: Float> {
    exchange: Exchange<'a>,
    store: &'a GradientStore<T>,
    id: StepId,
    shape: Shape,
    /// The host's first replica, from which the store counts.
    first_replica: usize,
    parts: Vec<Part>,
    /// This instance's replicas, each with its share of the micro-batches.
    states: Vec<(Range<usize>, Mutex<ReplicaState<'a, T>>)>,
    /// Only in a job that spans hosts, and only the instances that have a stripe of the step.
    progress: Option<ProgressThread<T>>,
    is_finished: bool,
}

struct ReplicaState<'a, T> {
    writer: SlotWriter<'a, T>,
    additions: Vec<Addition>,
    /// For each parameter, how many of the additions are done.
    done: Vec<usize>,
}

impl<T: Float> ReplicaState<'_, T> {
    /// Publishes the leading parameters that are complete. Returns whether there were new ones.
    fn publish(&mut self) -> bool {
        let waiting = &self.done[self.writer.published()..];
        let complete = waiting.iter().take_while(|&&done| done == self.additions.len()).count();
        if complete > 0 && complete == waiting.len() {
            self.writer.write_flags(self.additions.last().map_or(0, |last| last.slot + 1));
        }
        if complete > 0 {
            self.writer.publish(self.writer.published() + complete);
        }
        complete > 0
    }
}

impl<'a, T: Float> Step<'a, T> {
    #[track_caller]
    pub(super) fn begin(sums: &'a mut GradientReducer<T>, micro_batches: usize) -> Result<Self> {
        let call = Call::new::<T>(CallKind::Step { sums_id: sums.id }, micro_batches);
        let mut exchange = sums.channel.begin(call, 0)?;
        if micro_batches > sums.longest.micro_batches {
            let most = sums.longest.micro_batches;
            return reject(exchange, format!("these sums were set up for at most {most}"));
        }
        // Announcing early lets an instance that finishes first combine while this one computes.
        exchange.announce();
        sums.channel.endpoint.counters().enter(Phase::Compute);
        sums.steps_begun += 1;
        let id = StepId { number: sums.steps_begun, micro_batches };
        let schedule = Schedule { micro_batches, ..sums.longest };
        let replicas = sums.shape.replicas_of(sums.channel.endpoint.instance);
        let first_replica = replicas_of(sums.shape, &sums.channel.members).start;
        let (store, writers) =
            sums.store.writers(id, replicas.start - first_replica..replicas.end - first_replica);
        let state = |(replica, writer)| {
            let done = vec![0; store.layout.parameters.len()];
            let mut state = ReplicaState { writer, additions: schedule.additions(replica), done };
            state.publish();
            (schedule.share(replica), Mutex::new(state))
        };
        let states = replicas.map(Replica).zip(writers).map(state).collect();
        let (shape, parts) = (sums.shape, schedule.parts());
        let mut reduce = InterHostReduce::begin(&exchange, (store, id), shape, &parts);
        // The hosts compare their calls while they compute. An error shows again in `finish`.
        let _ = reduce.as_mut().map(InterHostReduce::advance);
        let progress = reduce.map(ProgressThread::new);
        Ok(Self {
            exchange,
            store,
            id,
            shape,
            first_replica,
            parts,
            states,
            progress,
            is_finished: false,
        })
    }

    /// Submits one micro-batch's gradient for one parameter, or `None` if it has none. It never
    /// waits for another replica, and `gradient` may be reused as soon as it returns.
    ///
    /// Each parameter takes each micro-batch of a replica once, in ascending order. Parameters may
    /// come in any order, but the sooner the first ones come, the more is summed before `finish`.
    pub fn contribute(
        &self,
        micro_batch: usize,
        parameter: usize,
        gradient: Option<&[T]>,
    ) -> Result<()> {
        let invalid = |why: String| {
            let what =
                format!("the gradient of parameter {parameter} in micro-batch {micro_batch}");
            Err(Error::InvalidArgument(format!("cannot take {what}: {why}")))
        };
        let parameters = &self.store.layout.parameters;
        let Some(len) = parameters.get(parameter).map(ExactSizeIterator::len) else {
            return invalid(format!("there are only {} parameters", parameters.len()));
        };
        if let Some(wrong) = gradient.map(<[T]>::len).filter(|&given| given != len) {
            return invalid(format!("it has {wrong} elements, and the parameter has {len}"));
        }
        let state =
            self.states.get(self.states.partition_point(|(share, _)| share.end <= micro_batch));
        let Some((share, state)) = state.filter(|(share, _)| share.contains(&micro_batch)) else {
            return invalid("that micro-batch does not fall to this instance".into());
        };
        let state = &mut *state.lock().unwrap_or_else(PoisonError::into_inner);
        let due = share.start + state.done[parameter];
        if micro_batch < due {
            return invalid("it was handed in before; hand in each once".into());
        } else if micro_batch > due {
            return invalid(format!("micro-batch {due} comes first; give it None if it has none"));
        }

        let addition = state.additions[state.done[parameter]];
        state.writer.add(parameter, addition, gradient);
        state.done[parameter] += 1;
        if state.done[parameter] == state.additions.len() {
            state.writer.fill_empty(parameter, addition.slot + 1);
        }
        if state.publish() {
            self.exchange.channel.endpoint.wake();
            self.progress.iter().for_each(ProgressThread::wake);
            if self.exchange.channel.span.is_none() {
                self.combine_ready(&mut state.writer);
            }
        }
        Ok(())
    }

    /// Waits for all instances, and returns the sums.
    pub fn finish(mut self) -> Result<Sums<'a, T>> {
        self.exchange.channel.endpoint.counters().enter(Phase::Communication);
        let mut writers = self.take_writers()?;
        self.exchange.channel.endpoint.check_not_failed()?;
        self.progress.iter().for_each(ProgressThread::wake);
        // Instances that are in different calls find out here, and not by waiting for ever.
        self.exchange.sync()?;
        let span = self.exchange.channel.span.as_ref();
        while let Some(awaited) =
            writers.iter().filter_map(SlotWriter::awaited).min().filter(|_| span.is_none())
        {
            self.wait_for(awaited)?;
            self.combine(&mut writers);
        }
        let parameters = self.store.layout.parameters.len();
        self.wait_for(parameters)?;
        let (store, has_parts) = (self.store, !self.parts.is_empty());
        let flags = || (0..parameters).map(|at| has_parts && store.has_gradient(at)).collect();
        // After the closing round, a peer may reset its flags for the next step.
        let on_host = span.is_none().then(flags);
        self.progress.take().map_or(Ok(()), ProgressThread::complete)?;
        self.exchange.sync()?;
        debug!("finished gradient step {}, with {} partial sums", self.id.number, self.parts.len());
        self.is_finished = true;
        self.exchange.channel.endpoint.counters().count_step();
        self.exchange.channel.endpoint.counters().enter(Phase::Optimizer);
        Ok(Sums { store: self.store, has_gradient: on_host.unwrap_or_else(flags) })
    }

    fn take_writers(&mut self) -> Result<Vec<SlotWriter<'a, T>>> {
        let endpoint = &self.exchange.channel.endpoint;
        let writer = |(share, state): (Range<usize>, Mutex<ReplicaState<'a, T>>)| {
            let ReplicaState { writer, done, .. } =
                state.into_inner().unwrap_or_else(PoisonError::into_inner);
            let Some(done) = done.get(writer.published()) else { return Ok(writer) };
            Err(endpoint.fail(Error::InvalidArgument(format!(
                "instance {} finished a step without the gradient of parameter {} in micro-batch \
                 {}; contribute it, as None if there is none",
                endpoint.instance,
                writer.published(),
                share.start + done
            ))))
        };
        self.states.drain(..).map(writer).collect()
    }

    fn combine_ready(&self, writer: &mut SlotWriter<'a, T>) {
        let trace = &self.exchange.channel.endpoint.counters().trace;
        let (start, before) = (trace.start(), writer.buckets_left());
        writer.combine(&self.parts);
        trace.add_since(start.filter(|_| writer.buckets_left() != before), Activity::Combine);
    }

    fn wait_for(&self, parameters: usize) -> Result<()> {
        let Exchange { channel, call, caller, .. } = self.exchange;
        channel.endpoint.wait((call, caller), &channel.members, |position| {
            let mut replicas = self.shape.replicas_of(channel.members[position]);
            replicas.all(|one| {
                self.store.has_published(Replica(one - self.first_replica), self.id, parameters)
            })
        })
    }

    fn combine(&self, writers: &mut [SlotWriter<'a, T>]) {
        thread::scope(|scope| {
            let (own, others) = writers.split_first_mut().expect("an instance has a replica");
            for writer in
                others.iter_mut().filter(|writer| writer.buckets_left() >= BUCKETS_PER_THREAD)
            {
                let _ = thread::Builder::new().spawn_scoped(scope, || self.combine_ready(writer));
            }
            self.combine_ready(own);
        });
        // This does the replicas that had too little left for a thread, or could not get one.
        writers.iter_mut().for_each(|writer| self.combine_ready(writer));
    }
}

impl<T: Float> fmt::Debug for Step<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Step").finish_non_exhaustive()
    }
}

impl<T: Float> Drop for Step<'_, T> {
    fn drop(&mut self) {
        drop(self.progress.take());
        if !self.is_finished && self.shape.num_instances > 1 {
            let endpoint = &self.exchange.channel.endpoint;
            let instance = endpoint.instance;
            let message = format!("instance {instance} gave up its {}", self.exchange.call);
            endpoint.fail(Error::PeerLost { instance, message });
        }
    }
}
