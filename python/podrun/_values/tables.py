"""Takes a `DataFrame` or a `Series` of pandas apart into arrays and lists, and builds it again."""

import importlib
from typing import Any

import numpy as np


def parts_of(table: Any) -> list[Any]:
    if table.ndim == 1:
        return [_axis_parts(table.index), table.name, _column_parts(table)]
    columns = [_column_parts(column) for _, column in table.items()]
    return [_axis_parts(table.index), _axis_parts(table.columns), columns]


def built(parts: list[Any], is_series: bool) -> Any:
    pandas = importlib.import_module("pandas")
    index, names, content = parts
    if is_series:
        return _column(pandas, content).set_axis(_axis(pandas, index)).rename(names)
    index = _axis(pandas, index)
    columns = {at: _column(pandas, one) for at, one in enumerate(content)}
    table = pandas.DataFrame(columns, index=range(len(index)))
    return table.set_axis(index).set_axis(_axis(pandas, names), axis=1)


def _axis_parts(index: Any) -> list[Any]:
    if type(index).__name__ == "RangeIndex":
        return [[index.name], range(index.start, index.stop, index.step)]
    levels = map(index.get_level_values, range(index.nlevels))
    return [[*index.names], [*map(_column_parts, levels)]]


def _axis(pandas: Any, parts: list[Any]) -> Any:
    names, levels = parts
    if isinstance(levels, range):
        return pandas.RangeIndex(levels, name=names[0])
    levels = [_column(pandas, one) for one in levels]
    if len(levels) > 1:
        return pandas.MultiIndex.from_arrays(levels, names=names)
    return pandas.Index(levels[0], dtype=levels[0].dtype).rename(names[0])


def _column_parts(column: Any) -> list[Any]:
    dtype = column.dtype
    if dtype.name == "category":
        cells = [column.array.codes, _column_parts(dtype.categories), dtype.ordered]
    elif dtype.kind in "mM" and hasattr(column.array, "asi8"):
        cells = column.array.asi8
    elif isinstance(dtype, np.dtype):
        cells = column.tolist() if dtype.kind == "O" else column.to_numpy()
    else:
        cells = column.to_numpy(object, na_value=None).tolist()
    return [str(dtype), cells]


def _column(pandas: Any, parts: list[Any]) -> Any:
    dtype, cells = parts
    if dtype == "category":
        codes, categories, is_ordered = cells
        cells = pandas.Categorical.from_codes(codes, _column(pandas, categories), is_ordered)
        return pandas.Series(cells)
    return pandas.Series(cells, dtype=dtype)
