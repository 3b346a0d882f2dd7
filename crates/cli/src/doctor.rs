//! `podrun doctor`: whether hosts are fit for a job, and what to do if not.

use clap::Args;
use podrun_console::Error;
use podrun_launcher::HostSettings;
use podrun_launcher::doctor::{self, Check};
use serde_json::json;

use crate::hosts::HostAccess;
use crate::kubernetes::KubernetesOptions;
use crate::stdout::{print, table};

#[derive(Args)]
#[command(after_help = "Example: podrun doctor -H node[1-4]")]
pub struct Options {
    /// Give the findings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: HostAccess,
    #[command(flatten)]
    kubernetes: KubernetesOptions,
}

pub fn doctor(options: &Options) -> Result<(), Error> {
    let pods = options.kubernetes.pods(&options.access, 1)?;
    let hosts = options.access.open(None, HostSettings { pods, ..HostSettings::default() })?;
    let checks = match hosts.settings().pods {
        Some(_) => podrun_kubernetes::examine(hosts)?,
        None => doctor::examine(&hosts)?,
    };
    let is_well = checks.iter().all(|check| check.fix.is_none());
    print(&match options.json {
        true => format!("{:#}", json!({ "version": 1, "ok": is_well, "checks": checks })),
        false => as_text(&checks),
    })?;
    if is_well { Ok(()) } else { Err(Error::silent(1)) }
}

fn as_text(checks: &[Check]) -> String {
    let host = |check: &Check| check.host.clone().unwrap_or_else(|| "all".into());
    let row = |check: &Check| {
        let result = if check.fix.is_some() { "FAILED" } else { "ok" };
        [host(check), check.check.clone(), result.into(), check.found.clone()]
    };
    let fix = |check: &Check| {
        Some(format!("\nfix for {} ({}): {}", host(check), check.check, check.fix.as_ref()?))
    };
    let fixes: String = checks.iter().filter_map(fix).collect();
    let ending = if fixes.is_empty() { "\nall is well" } else { &fixes };
    format!("{}\n{ending}", table(["host", "check", "result", "found"], checks.iter().map(row)))
}
