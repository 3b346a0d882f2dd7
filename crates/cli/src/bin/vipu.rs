//! The `vipu` command.

#[path = "../hand_over.rs"]
mod hand_over;

fn main() -> std::process::ExitCode {
    hand_over::to_podrun("vipu")
}
