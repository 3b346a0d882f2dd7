//! The launcher's side of the run record. Trouble with it costs one warning, and never the job.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use podrun_collective::Report;
use podrun_layout::Layout;
use podrun_record::{InstanceUse, Log, Record, Recorder, Shape};

use crate::output::Piece;
use crate::protocol::{Exit, Source};
use crate::{Outcome, Program};

static HAS_WARNED: AtomicBool = AtomicBool::new(false);

fn tolerate<T>(result: io::Result<T>) -> Option<T> {
    let warn = |error: &io::Error| {
        if !HAS_WARNED.swap(true, Relaxed) {
            let fix = "PODRUN_HOME chooses another place";
            crate::speech::warn(format!("cannot record this job: {error}; {fix}"));
        }
    };
    result.inspect_err(warn).ok()
}

/// The log, which the printer's thread writes too.
#[derive(Clone, Default)]
pub(crate) struct SharedLog(Option<Arc<Mutex<Log>>>);

impl SharedLog {
    fn with(&self, write: impl FnOnce(&mut Log) -> io::Result<()>) {
        if let Some(log) = &self.0 {
            tolerate(write(&mut log.lock().unwrap_or_else(PoisonError::into_inner)));
        }
    }

    pub fn push(&self, source: Source, piece: &Piece) {
        let (instance, stream) = (source.instance.0, source.stream as usize);
        self.with(|log| match piece {
            Piece::Chunk(lines) if source == Source::LAUNCHER => log.write(lines),
            Piece::Chunk(chunk) => log.push(instance, stream, chunk),
            Piece::End => log.end(instance, stream),
        });
    }

    pub fn write(&self, lines: &str) {
        self.with(|log| log.write(lines.as_bytes()));
    }
}

/// The default keeps nothing.
#[derive(Default)]
pub(crate) struct Journal {
    recorder: Option<Recorder>,
    has_news: bool,
    pub log: SharedLog,
}

fn shape(layout: &Layout) -> Shape {
    Shape {
        instances: layout.shape.num_instances,
        replicas: layout.shape.num_replicas,
        devices_per_replica: layout.shape.devices_per_replica,
        threads_per_replica: layout.shape.threads(),
    }
}

fn hosts(layout: &Layout) -> Vec<(String, usize)> {
    layout.hosts.iter().map(|host| (host.name.clone(), host.instances.len())).collect()
}

impl Journal {
    pub fn open(program: &Program, layout: &Layout, socket: Option<String>) -> Self {
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let known = Record {
            host: podrun_net::host_name(),
            socket,
            layout: shape(layout),
            hosts: hosts(layout),
            versions: [
                ("podrun".into(), env!("CARGO_PKG_VERSION").into()),
                ("linux".into(), kernel),
            ]
            .into(),
            ..Record::default()
        };
        // podrun's own programs go without the word `internal`.
        let command = [
            std::slice::from_ref(&program.name),
            &program.arguments[usize::from(program.is_podrun)..],
        ]
        .concat();
        let (recorder, log) =
            tolerate(Recorder::create(&command, &program.variables, known)).unzip();
        Self { recorder, has_news: false, log: SharedLog(log.map(|log| Arc::new(Mutex::new(log)))) }
    }

    pub fn id(&self) -> Option<&str> {
        self.recorder.as_ref().map(|recorder| &*recorder.record.id)
    }

    fn with(&mut self, change: impl FnOnce(&mut Recorder) -> io::Result<()>) {
        self.recorder.as_mut().map(change).map(tolerate);
    }

    pub fn restart(&mut self, layout: &Layout) {
        self.with(|recorder| {
            let record = &mut recorder.record;
            (record.layout, record.restarts) = (shape(layout), record.restarts + 1);
            record.hosts = hosts(layout);
            record.instances.clear();
            recorder.save()
        });
    }

    /// Writes what has come in, for those who look at a live job.
    pub fn save(&mut self) {
        if std::mem::take(&mut self.has_news) {
            self.with(|recorder| recorder.save());
        }
    }

    pub fn report(&mut self, report: Report) {
        self.has_news = true;
        self.with(|recorder| match report {
            Report::Metrics(step, values) => recorder.add_metrics(step, &values),
            Report::Software(name, version) => {
                recorder.record.versions.insert(name, version);
                Ok(())
            }
            Report::NotRepeatable(reason) => {
                recorder.add_not_repeatable(&reason);
                Ok(())
            }
            Report::Saved { .. } => Ok(()),
        });
    }

    /// `seen_bytes` is the most that a sample showed, which counts the instance's children too.
    pub fn exit(&mut self, exit: &Exit, seen_bytes: u64) {
        let standing = exit.standing.as_ref();
        let secs = |time: std::time::Duration| time.as_millis() as f64 / 1000.0;
        let used = InstanceUse {
            instance: exit.instance.0,
            peak_memory_bytes: exit.peak_memory_bytes.max(seen_bytes),
            cpu_secs: secs(exit.cpu),
            step: standing.map(|one| one.step),
            compute_secs: standing
                .map(|one| secs(one.elapsed.saturating_sub(one.waiting + one.loading))),
            data_secs: standing.map(|one| secs(one.loading)),
            waiting_secs: standing.map(|one| secs(one.waiting)),
        };
        if let Some(Recorder { record, .. }) = &mut self.recorder {
            let place = record.instances.partition_point(|other| other.instance < used.instance);
            record.instances.insert(place, used);
        }
    }

    pub fn finish(&mut self, outcome: &Outcome) {
        self.log.write(&outcome.report());
        self.with(|recorder| {
            recorder.finish(outcome.result(), outcome.code, outcome.cause.as_deref())
        });
    }
}
