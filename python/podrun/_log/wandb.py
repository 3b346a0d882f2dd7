"""Sends metrics through the client of Weights & Biases, which must never prompt or end a job."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from podrun import _native
from podrun._checks import require_package

_CONNECT_SECS = 30
_NOT_ONLINE = ("offline", "dryrun", "disabled")
_WAYS_TO_GO_ON = ("resume", "resume_from", "fork_from")
# How many runs of each description this process has started.
_started: Counter[str] = Counter()


class WeightsAndBiases:
    def __init__(self, job: _native.Job, arguments: dict[str, Any], config: dict[str, Any]) -> None:
        require_package("wandb", "logging to Weights & Biases")
        import wandb

        program, is_restart = _native.program_identity(job)
        has_chosen = any(_setting(arguments, way) for way in _WAYS_TO_GO_ON)
        if not has_chosen and not _setting(arguments, "id", "run_id"):
            arguments["id"] = _run_id(program, config, arguments)
        own = arguments.get("config") or {}
        arguments["config"] = {**config, **own} if isinstance(own, Mapping) else own
        earlier = wandb.run
        self._run = _start(arguments, resumes=is_restart and not has_chosen)
        # Unless it is told otherwise, the client hands back a run that is open, as it is.
        self._is_ours = self._run is not earlier
        if not self._is_ours:
            self._run.config.setdefaults(config)

    def add(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step)

    def close(self, has_failed: bool) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(has_failed))


def _setting(arguments: dict[str, Any], name: str, in_settings: str | None = None) -> Any:
    """What the user has chosen: by an argument, in `settings`, or by the client's variables."""
    import wandb

    given, key = arguments.get("settings") or {}, in_settings or name
    chosen = (
        given.get(key) if isinstance(given, dict) else given.model_dump(exclude_unset=True).get(key)
    )
    return arguments.get(name) or chosen or getattr(wandb.setup().settings, key)


def _run_id(program: str, config: dict[str, Any], arguments: dict[str, Any]) -> str:
    """The same in each restart. That may skip finished trainings, so their order is not enough."""
    described = [program, sys.argv, config, arguments.get("name"), str(arguments.get("config"))]
    description = json.dumps(described, default=str)
    _started[description] += 1
    return hashlib.sha256(f"{description}{_started[description]}".encode()).hexdigest()[:16]


def _start(arguments: dict[str, Any], resumes: bool) -> Any:
    import wandb

    if _setting(arguments, "mode") in _NOT_ONLINE:
        return wandb.init(**arguments)
    if wandb.run is not None and wandb.run.settings.mode in _NOT_ONLINE:
        return wandb.init(**{**arguments, "mode": wandb.run.settings.mode})
    online = dict(arguments)
    if isinstance(settings := arguments.get("settings") or {}, dict):
        online["settings"] = {"init_timeout": _CONNECT_SECS, **settings}
    if resumes:
        online["resume"] = "allow"
    try:
        # `login` says no while a run is open, although that run has logged in.
        if wandb.run is not None or wandb.login(prompt=False, verify=False):
            return wandb.init(**online)
        reason = "there is no login"
    except wandb.Error as error:
        reason = f"its server did not take the run ({str(error).splitlines()[0]})"
        # The client holds on to the id of a run that it could not start.
        refused = _setting(arguments, "id", "run_id")
        arguments = {**arguments, "id": refused and f"{refused}-offline"}
    run = wandb.init(**{**arguments, "mode": "offline"})
    print(
        f"podrun: note: Weights & Biases runs offline, since {reason}; "
        "`wandb login` and `wandb sync` upload the run later",
        file=sys.stderr,
        flush=True,
    )
    return run
