"""Keeps a resume from losing what the training has written to its logger's folder."""

import csv
import functools
from pathlib import Path
from typing import Any

from podrun._patches import PrivateNames
from podrun._patches.lightning import package_of


def keep_best(trainer: Any) -> None:
    """Each start has a new `version_N` for its checkpoints, where Lightning forgets the best."""
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "dirpath", "") is None:
            callback.load_state_dict = functools.partial(_load_best, callback)


def _load_best(callback: Any, state: dict[str, Any]) -> None:
    old, new = (
        Path(one or "").absolute().parts for one in (state.get("dirpath"), callback.dirpath)
    )
    is_other_version = (old[:-2], old[-1]) == (new[:-2], new[-1])
    type(callback).load_state_dict(
        callback, state | {"dirpath": callback.dirpath} if is_other_version else state
    )


def keep_rows(trainer: Any) -> None:
    """A `CSVLogger` with a fixed version would delete its file."""
    package = package_of(trainer).__name__
    names = PrivateNames(package.partition(".")[0], "a resume")
    writer = names.get(f"{package}.loggers.csv_logs:ExperimentWriter")
    names.require(writer, "_check_log_dir_exists")
    writer._check_log_dir_exists = _read_header


def _read_header(writer: Any) -> None:
    if writer._fs.isfile(writer.metrics_file_path):
        with writer._fs.open(writer.metrics_file_path, "r", newline="") as file:
            writer.metrics_keys = next(csv.reader(file), [])
