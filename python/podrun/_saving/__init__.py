"""Checkpoints of the user's objects, on those of the Rust library."""
