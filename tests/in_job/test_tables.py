"""A checkpoint holds pandas' tables."""

from datetime import date

import numpy as np
import pandas as pd

import podrun


def test_tables_keep_their_cells_types_and_labels(tmp_path):
    times = pd.to_datetime(["2020-01-02 03:04:05.123456789", None])
    frame = pd.DataFrame(
        {
            "small": np.array([1, 2], "i1"),
            "text": ["é", None],
            "count": pd.array([None, 2**60 + 1], "Int64"),
            "time": times,
            "zoned": times.tz_localize("Europe/Paris"),
            "span": times - times[0],
            "level": pd.Categorical(["low", None], ["low", "high"], ordered=True),
            3: [[1], {"a": date(2020, 1, 2)}],
        }
    )
    by_two = frame.set_index(["small", "text"])
    tables = [frame, frame.set_index("time"), by_two, frame[:0], frame[[]]]
    tables += [pd.DataFrame(), frame[["text", "text"]], by_two["level"], pd.Series([0.1])]
    with podrun.Checkpoints(tmp_path, {"tables": tables}):
        pass
    podrun.Checkpoints(tmp_path, {"tables": (loaded := [])}).close()
    for got, table in zip(loaded, tables, strict=True):
        same = pd.testing.assert_series_equal if table.ndim == 1 else pd.testing.assert_frame_equal
        same(got, table, check_exact=True)
