//! The `podrun` command, with real processes, as a user without root.

mod bad_input;
mod chaos;
mod checkpoint_files;
mod checkpoints;
mod deaths;
mod debug_log;
mod demo;
mod environment;
mod gpus;
mod hangs;
mod library;
mod machine;
mod memory;
mod output;
mod program;
mod records;
mod resizes;
mod restarts;
mod sandbox;
mod signals;
mod survivors;
