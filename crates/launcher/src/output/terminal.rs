//! Lends the terminal to an instance that reads it.
//!
//! Instances are in process groups of their own, so the kernel stops one that reads the terminal.
//! If the job is in the foreground, the launcher then does what a shell's `fg` does. A job in the
//! background thus never takes input that was meant for the shell.

use std::fs::File;

use podrun_layout::Instance;
use rustix::process::{Pid, getpgrp};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

const PATH: &str = "/dev/tty";

/// SIGTTOU must be blocked, or taking the terminal back would suspend the launcher.
#[derive(Default)]
pub(crate) struct Terminal(Option<Loan>);

struct Loan {
    terminal: File,
    instance: Instance,
    group: Pid,
}

impl Terminal {
    /// Whether this process has a terminal at all.
    pub fn exists() -> bool {
        File::open(PATH).is_ok()
    }

    /// Makes `group` the foreground process group. Returns false if the job is in the background.
    pub fn lend(&mut self, instance: Instance, group: Pid) -> bool {
        self.take_back();
        let terminal = File::open(PATH).ok();
        let lent =
            terminal.filter(|one| tcgetpgrp(one) == Ok(getpgrp()) && tcsetpgrp(one, group).is_ok());
        self.0 = lent.map(|terminal| Loan { terminal, instance, group });
        self.0.is_some()
    }

    pub fn is_lent_to(&self, instance: Instance) -> bool {
        self.0.as_ref().is_some_and(|loan| loan.instance == instance)
    }

    pub fn take_back(&mut self) {
        // The shell may have taken it in the meantime.
        if let Some(loan) = self.0.take().filter(|loan| tcgetpgrp(&loan.terminal) == Ok(loan.group))
        {
            let _ = tcsetpgrp(loan.terminal, getpgrp());
        }
    }
}

/// Says what a second one would do, but only to a terminal, since a full pipe would block us.
pub fn answer_ctrl_c() {
    if std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        podrun_console::print("\npodrun: stopping; another Ctrl-C kills the job\n");
    }
}
