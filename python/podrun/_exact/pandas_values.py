"""Handles the `DataFrame` or `Series` in which a script keeps results, without importing pandas."""

import importlib
from typing import Any

from podrun._values import kinds

_KEY = "podrun: pandas"
_LAST_ROWS = 64


def is_pandas(value: object) -> bool:
    return any(kinds.is_instance(value, "pandas", name) for name in ("DataFrame", "Series"))


def summary(value: Any) -> str:
    return f"{value.shape} {value.tail(_LAST_ROWS).to_csv()}"


def to_plain(value: Any) -> Any:
    """Any other value stays as it is."""
    if not is_pandas(value):
        return value
    frame = value if value.ndim == 2 else value.to_frame(value.name)
    types = [*map(str, frame.dtypes)]
    return {_KEY: frame.to_dict("tight"), "types": types, "is_series": value.ndim == 1}


def from_plain(value: Any) -> Any:
    if not (type(value) is dict and _KEY in value):
        return value
    frame = importlib.import_module("pandas").DataFrame.from_dict(value[_KEY], "tight")
    frame = frame.astype(dict(zip(frame.columns, value["types"], strict=True)))
    return frame.iloc[:, 0] if value["is_series"] else frame
