"""podrun's own messages: what they carry, and how many a step takes."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from podrun import _exchange

PROGRAMS = Path(__file__).parent / "programs"


def test_plain_data_comes_back_as_it_was():
    value = {(1, "a\0\udc80"): [None, True, 2**70, -0.0, float("inf"), b"\0x", {frozenset({3})}]}
    assert repr(_exchange.decode(_exchange.encode(value))) == repr(value)
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5)]
    assert repr(_exchange.decode(_exchange.encode(arrays))) == repr(arrays)


def test_no_object_is_sent_or_made():
    with pytest.raises(TypeError, match="a function is no plain data"):
        _exchange.encode([lambda: 0])
    for message in (pickle.dumps(print), b'["eval","1"]\0', b'["array",["bytes",0,8],"O",1]\0' * 2):
        with pytest.raises((ValueError, KeyError)):
            _exchange.decode(message)


@pytest.mark.usefixtures("own_home")
def test_a_step_makes_two_small_calls_beside_its_sum(shell):
    line = f"PAUSE=0.05 EPOCHS=8 PODRUN_LOG=debug podrun run -n 2 python {PROGRAMS}/recovering.py"
    log = "\n".join(re.findall(r"(?m)^\[0\] .*", shell(line).stderr))
    # This step begins no epoch, and has none of the checks that only some steps have.
    step = log.partition("step 22 in process")[2].partition("step 23 in process")[0]
    calls = re.findall(r"channel: ([a-z_ ]+)[^\n]* among", step)
    assert calls == ["gradient step", "all_reduce", "all_reduce"]
