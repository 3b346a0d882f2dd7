//! `status`, `stop`, `profile` and `resize` on Kubernetes. Each calls the launcher's pod itself.

use std::io;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::Duration;

use podrun_console::{self as console, Error};
use podrun_launcher::profile::{ProfilePart, ProfileRequest};
use podrun_launcher::resize::ResizeRequest;
use podrun_launcher::{JobView, stopped_by};
use podrun_layout::InstanceCount;
use podrun_process::signals::{self, Signals};
use podrun_process::{child, readable};
use podrun_protocol::pods::PodOptions;
use podrun_record::{Record, RecordDir};

use super::mirror::{self, Remote};
use super::objects::{Objects, Role, Snapshot};
use super::session::Session;
use super::waiting::Wait;
use crate::messages::{CLIENT_TIMEOUT, Hello, Status};

/// The launcher may take half of this to read the stacks.
const STATUS_TIMEOUT: Duration = Duration::from_secs(60);

/// A job on Kubernetes whose end this machine has not seen.
pub struct RemoteJob(Objects);

impl RemoteJob {
    /// Returns `None` for any other job.
    pub fn of(entry: &RecordDir) -> Option<Self> {
        Remote::of(entry).map(|remote| Self(remote.objects))
    }

    /// Brings such a job's record up to date, if no process follows it, and leaves one that does.
    pub fn refresh(entry: &RecordDir) {
        if Self::of(entry).is_none() || entry.is_live() {
            return;
        }
        let mut command = child::internal_command("kubernetes-follower");
        command.arg(&entry.id).stdin(Stdio::null()).stdout(Stdio::piped());
        if let Ok(Some(mut stdout)) = child::spawn(command, None).map(|mut it| it.stdout.take()) {
            let _ = io::copy(&mut stdout, &mut io::sink());
        }
    }

    fn call(&self, snapshot: &Snapshot, hello: &Hello) -> Result<Session, Error> {
        let pod = snapshot.launcher().ok_or_else(|| {
            let what = self.0.obstacle(snapshot, Role::Launcher).map(|it| it.what);
            Error::new(format!("the launcher's pod {}", what.unwrap_or_default()))
        })?;
        Session::open(&self.0.kubectl, pod, hello)
    }

    fn num_hosts(snapshot: &Snapshot) -> usize {
        snapshot.job(Role::Host(0))["spec"]["completions"].as_u64().unwrap_or(0) as usize
    }

    /// Brings `record` up to date. The view's report also says why any pod does not run.
    pub fn status(&self, record: &mut Record) -> Result<JobView, Error> {
        let snapshot = self.0.look()?;
        let mut session = self.call(&snapshot, &Hello::Status)?;
        let Status { record: theirs, mut view } =
            session.set_timeout(Some(STATUS_TIMEOUT)).receive()?;
        if let Some(theirs) = theirs.and_then(|text| serde_json::from_str(&text).ok()) {
            *record = mirror::merged(record, theirs);
        }
        let describe = |role| {
            Some(format!("{} {}", self.0.subject(role), self.0.obstacle(&snapshot, role)?.what))
        };
        view.report.extend((0..Self::num_hosts(&snapshot)).map(Role::Host).find_map(describe));
        Ok(view)
    }

    /// Has the job save and end, and does not wait for that.
    pub fn stop(&self) -> Result<(), Error> {
        let snapshot = self.0.look()?;
        // To delete the pods has the job save too, but loses its last output.
        self.call(&snapshot, &Hello::Stop)
            .and_then(|mut it| it.receive())
            .or_else(|_| self.0.delete())
    }

    /// Returns a function that waits for the next part of the answer.
    pub fn profile(
        &self,
        request: ProfileRequest,
    ) -> Result<impl FnMut() -> Result<ProfilePart, Error>, Error> {
        let timeout = request.timeout.saturating_add(STATUS_TIMEOUT);
        let mut session = self.call(&self.0.look()?, &Hello::Profile(request))?;
        Ok(move || session.set_timeout(Some(timeout)).receive())
    }

    /// Adds pods before the job is asked, and takes them away after it has let go of them.
    pub fn resize(
        &self,
        instances: Option<InstanceCount>,
        num_hosts: Option<usize>,
    ) -> Result<String, Error> {
        let snapshot = self.0.look()?;
        let before = Self::num_hosts(&snapshot);
        let wanted = num_hosts.unwrap_or(before);
        if wanted > before {
            self.add_pods(before, wanted).inspect_err(|_| drop(self.0.scale(before))).map_err(
                |error| Error {
                    cause: format!("the job was not resized: {}", error.cause),
                    ..error
                },
            )?;
        }
        let hosts =
            num_hosts.map(|num_hosts| PodOptions { num_hosts, ..self.0.options.clone() }.hosts());
        let mut session =
            self.call(&snapshot, &Hello::Resize(ResizeRequest { instances, hosts }))?;
        // Without an answer, the job may be on either layout, so all pods stay.
        let answer: Result<String, Error> = session.set_timeout(None).receive()?;
        let needed = if answer.is_ok() { wanted } else { before };
        if needed < wanted.max(before)
            && let Err(error) = self.0.scale(needed)
        {
            console::warn(format!("{}; some pods stay idle", error.cause));
        }
        answer
    }

    fn add_pods(&self, before: usize, wanted: usize) -> Result<(), Error> {
        let signals = Signals::capture(&[]).map_err(Error::new)?;
        self.0.scale(wanted)?;
        let (roles, mut wait) =
            (Vec::from_iter((before..wanted).map(Role::Host)), Wait::new(&self.0));
        while !wait.look(CLIENT_TIMEOUT)?.map_or(Ok(false), |it| wait.are_running(&it, &roles))? {
            if readable([signals.as_fd()], Some(wait.pause())).map_err(Error::new)? == [true] {
                return Err(stopped_by(signals.next().map_err(Error::new)?.0));
            }
        }
        signals::unblock_all();
        Ok(())
    }
}
