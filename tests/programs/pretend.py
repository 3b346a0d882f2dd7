"""Stands in for a training or inference program. It notes its arguments in `calls.jsonl`.

It runs the code in $DO, in which `flag(name)` is an option's value, and `event` logs for MLPerf.
"""

import json
import os
import sys
import time  # noqa: F401

INSTANCE = int(os.environ.get("PODRUN_INSTANCE", 0))


def flag(name, default=None):
    places = [place for place, word in enumerate(sys.argv) if word == f"--{name}"]
    return sys.argv[places[-1] + 1] if places else default


def event(key, secs=0, value=None, **metadata):
    fields = {"time_ms": 1000 * secs, "key": key, "value": value, "metadata": metadata}
    print(":::MLLOG", json.dumps(fields))


if INSTANCE == 0:
    names = ("PODRUN_NUM_INSTANCES", "PODRUN_NUM_REPLICAS", "PODRUN_DEVICES_PER_REPLICA")
    call = {"arguments": sys.argv[1:], "layout": [os.environ.get(name) for name in names]}
    with open("calls.jsonl", "a") as calls:
        print(json.dumps(call), file=calls)
exec(os.environ.get("DO", ""))
