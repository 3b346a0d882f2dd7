//! The launcher's own lines on stderr, in the form that its command has chosen.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

/// Gives a line its form, or hides it.
pub type Style = fn(&str) -> Option<String>;

static STYLE: OnceLock<Style> = OnceLock::new();

/// From now on, this process's lines go through `style`. They come as `podrun: warning: ...`.
pub fn set_style(style: Style) {
    STYLE.get_or_init(|| style);
}

pub(crate) fn styled(lines: &str) -> String {
    let Some(style) = STYLE.get() else { return lines.into() };
    lines.lines().filter_map(style).map(|line| line + "\n").collect()
}

/// Says one line, as a warning.
pub fn warn(text: impl Display) {
    say(&format!("podrun: warning: {text}\n"));
}

/// Says one line, as a note.
pub fn note(text: impl Display) {
    say(&format!("podrun: note: {text}\n"));
}

/// Writes `lines`, each of which ends in a newline.
pub fn say(lines: &str) {
    let _ = io::stderr().write_all(styled(lines).as_bytes());
}
