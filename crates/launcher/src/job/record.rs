//! Writes the job's run record, on a thread of its own, so that a slow disk delays no decision.

use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use podrun_layout::Layout;
use podrun_protocol::handshake::VERSION;
use podrun_protocol::{Exit, JobResult};
use podrun_record::{Extent, InstanceUsage, Log, Record, Recorder, Recovery, Resize, Stretch};
use podrun_rendezvous::{InstanceStatus, Report};

use crate::inbox::{Inbox, Message};
use crate::output::log::{SharedLog, warn_on_error};
use crate::setup::footprint::extent;
use crate::spec::JobSpec;
use crate::supervision::status;
use crate::{profile, resize};

/// With more changes than this unwritten, the launcher waits for the disk.
const MAX_TASKS: usize = 16_384;

type Change = Box<dyn FnOnce(&mut Recorder) -> io::Result<()> + Send>;

enum Task {
    Change(Change),
    /// Write the changes, if there are any.
    Save,
    /// Call this once all earlier tasks are done.
    Then(Box<dyn FnOnce() + Send>),
    Finish(JobResult),
}

fn write_record(mut recorder: Recorder, tasks: &Receiver<Task>) {
    let mut has_changed = false;
    for task in tasks {
        match task {
            Task::Change(change) => {
                has_changed = true;
                warn_on_error(change(&mut recorder));
            }
            Task::Save if std::mem::take(&mut has_changed) => _ = warn_on_error(recorder.save()),
            Task::Save => {}
            Task::Then(call) => call(),
            Task::Finish(ended) => {
                let (code, cause) = ended.code_and_cause();
                warn_on_error(recorder.finish(ended.word(), code, cause));
                return;
            }
        }
    }
}

/// The default keeps nothing.
#[derive(Default)]
pub(crate) struct RecordWriter {
    id: Option<String>,
    writer: Option<(SyncSender<Task>, JoinHandle<()>)>,
    pub log: SharedLog,
}

impl RecordWriter {
    pub fn open(JobSpec { name, program, .. }: &JobSpec, layout: &Layout, inbox: &Inbox) -> Self {
        let (sender, tasks) = mpsc::sync_channel(MAX_TASKS);
        let for_resizes = inbox.sender.clone();
        let resize_socket = resize::socket::listen(move |request, client| {
            drop(for_resizes.send(Message::Resize(request, client)));
        });
        let for_profiles = inbox.sender.clone();
        let profile_socket = profile::listen(move |request, client| {
            drop(for_profiles.send(Message::Profile(request, client)));
        });
        let Extent { layout, hosts } = extent(layout);
        let (for_status, inbox) = (sender.clone(), inbox.sender.clone());
        // `podrun status` reads the record after our answer, so that is saved first.
        let socket = status::listen(move |client| {
            let inbox = inbox.clone();
            let ask =
                Task::Then(Box::new(move || drop(inbox.send(Message::StatusRequest(client)))));
            let _ = for_status.send(Task::Save).and_then(|()| for_status.send(ask));
        });
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let known = Record {
            name: name.clone(),
            host: podrun_net::host_name(),
            socket: socket.ok(),
            resize_socket: resize_socket.ok(),
            profile_socket: profile_socket.ok(),
            layout,
            hosts,
            versions: [("podrun".into(), VERSION.into()), ("linux".into(), kernel)].into(),
            ..Record::default()
        };
        let start = |(recorder, log): (Recorder, Log)| {
            let id = Some(recorder.record.id.clone());
            let thread = thread::Builder::new().spawn(move || write_record(recorder, &tasks))?;
            let log = SharedLog::new(log);
            Ok(Self { id, writer: Some((sender, thread)), log })
        };
        warn_on_error(Recorder::create(&program.words(), &program.variables, known).and_then(start))
            .unwrap_or_default()
    }

    pub fn id(&self) -> Option<&str> {
        self.id.as_deref()
    }

    fn send(&self, task: Task) {
        if let Some((sender, _)) = &self.writer {
            let _ = sender.send(task);
        }
    }

    fn change(&self, change: impl FnOnce(&mut Recorder) -> io::Result<()> + Send + 'static) {
        self.send(Task::Change(Box::new(change)));
    }

    pub fn restart(&self, layout: &Layout) {
        let Extent { layout: shape, hosts } = extent(layout);
        self.change(move |Recorder { record, .. }| {
            (record.layout, record.hosts) = (shape, hosts);
            record.instances.clear();
            Ok(())
        });
        self.save();
    }

    pub fn add_recovery(&self, recovery: Recovery) {
        self.change(move |Recorder { record, .. }| {
            record.restarts += 1;
            record.recoveries.push(recovery);
            Ok(())
        });
    }

    /// The last recovery has become the start of a whole restart, which has an entry of its own.
    pub fn take_restart_back(&self) {
        self.change(|Recorder { record, .. }| {
            record.restarts = record.restarts.saturating_sub(1);
            Ok(())
        });
    }

    pub fn change_recoveries(&self, change: impl FnOnce(&mut [Recovery]) + Send + 'static) {
        self.change(move |Recorder { record, .. }| {
            change(&mut record.recoveries);
            Ok(())
        });
    }

    pub fn add_resize(&self, resize: Resize) {
        self.change(move |Recorder { record, .. }| {
            record.resizes.push(resize);
            Ok(())
        });
    }

    pub fn change_last_resize(&self, change: impl FnOnce(&mut Resize) + Send + 'static) {
        self.change(move |Recorder { record, .. }| {
            record.resizes.last_mut().map(change);
            Ok(())
        });
    }

    /// Has `call` called on the record's thread, once all that has come in is written.
    pub fn after_save(&self, call: impl FnOnce() + Send + 'static) {
        self.save();
        self.send(Task::Then(Box::new(call)));
    }

    /// Writes what has come in, for those who look at a live job.
    pub fn save(&self) {
        self.send(Task::Save);
    }

    pub fn report(&self, report: Report) {
        let now = Instant::now();
        self.change(move |recorder| match report {
            Report::Metrics(step, values, is_automatic) => {
                recorder.add_metrics(step, now, values, is_automatic)
            }
            Report::Software(name, version) => {
                recorder.record.versions.insert(name, version);
                Ok(())
            }
            Report::NotRepeatable(reason) => {
                recorder.add_not_repeatable(&reason);
                Ok(())
            }
            Report::Checkpoint(path) | Report::SavedByFramework { path, .. } => {
                recorder.record.checkpoint = Some(path);
                Ok(())
            }
            Report::Weights(step, checksum) => {
                recorder.add_checksum(step, checksum);
                Ok(())
            }
            _ => Ok(()),
        });
    }

    /// `status` is that of any instance now.
    pub fn add_stretch(&self, status: &InstanceStatus, secs: podrun_record::PartSecs) {
        let stretch = Stretch { step: status.step, secs };
        self.note_start_up(status);
        self.change(move |recorder| {
            recorder.add_stretch(stretch);
            Ok(())
        });
    }

    fn note_start_up(&self, status: &InstanceStatus) {
        if let Some(time) = status
            .phases
            .and_then(|all| Instant::now().checked_sub(status.exiting + all.iter().sum()))
        {
            self.change(move |recorder| {
                recorder.note_steps_since(time);
                Ok(())
            });
        }
    }

    /// `seen_bytes` is the most that a sample showed, which counts the instance's children too.
    pub fn exit(&self, exit: &Exit, seen_bytes: u64) {
        let status = exit.status.as_ref();
        let secs = |time: Duration| time.as_millis() as f64 / 1000.0;
        status.inspect(|status| self.note_start_up(status));
        let phases = status
            .and_then(|one| one.phases)
            .map_or([None; 7], |all| all.map(|one| Some(secs(one))));
        let [data, compute, communication_secs, waiting, optimizer_secs, saving_secs, other_secs] =
            phases;
        let rest = status.map(|one| secs(one.elapsed.saturating_sub(one.waiting + one.loading)));
        let used = InstanceUsage {
            instance: exit.instance.0,
            peak_memory_bytes: exit.peak_memory_bytes.max(seen_bytes),
            cpu_secs: secs(exit.cpu),
            step: status.map(|one| one.step),
            compute_secs: compute.or(rest),
            data_secs: data.or(status.map(|one| secs(one.loading))),
            waiting_secs: waiting.or(status.map(|one| secs(one.waiting))),
            communication_secs,
            optimizer_secs,
            saving_secs,
            other_secs,
            steps_made: compute.and(status).map(|one| one.steps_made),
        };
        self.change(move |Recorder { record, .. }| {
            record.instances.retain(|replaced| replaced.instance != used.instance);
            let place = record.instances.partition_point(|other| other.instance < used.instance);
            record.instances.insert(place, used);
            Ok(())
        });
    }

    /// Returns once the record is complete.
    pub fn finish(&mut self, ended: &JobResult) {
        if let Err(error) = &ended.result {
            self.log.write(&error.report());
        }
        self.send(Task::Finish(ended.clone()));
        if let Some((_, thread)) = self.writer.take() {
            let _ = thread.join();
        }
    }
}
