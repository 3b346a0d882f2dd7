"""Checksums of arrays and tensors."""

import zlib
from typing import Any

import numpy as np

from podrun._bytes import as_bytes
from podrun._values import kinds

_SAMPLED_ELEMENTS = 1024
# A generator's state is smaller than this, and must be read whole: a draw changes few bytes.
_WHOLE_ELEMENTS = 8192
# Of a larger data set, which may be mapped from a disk, only some rows are read.
_WHOLE_BYTES = 2**28
_SAMPLED_ROWS = 1024


def whole(array: Any) -> int:
    if kinds.is_tensor(array):
        return zlib.crc32(as_bytes(_elements(array)).numpy().data)
    array = np.asarray(array)
    if array.dtype.kind in "OT":
        return zlib.crc32(repr(array.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view("u1").data)


def sampled(array: Any) -> int:
    """Checksums a few evenly spread elements, enough to see whether training has changed them."""
    if kinds.is_tensor(array):
        if array.is_meta:
            return 0
        flat = _elements(array)
        # To flatten it would copy all of it.
        if not flat.is_contiguous() and flat.numel() > _WHOLE_ELEMENTS:
            places = np.arange(0, flat.numel(), _stride(flat.numel()))
            return whole(flat[np.unravel_index(places, flat.shape)])
        flat = flat.reshape(-1)
    elif isinstance(array, np.ndarray) or all(one.platform == "cpu" for one in array.devices()):
        flat = np.asarray(kinds.without_key_type(array)).flat
    else:
        flat = kinds.without_key_type(array).reshape(-1)
    return whole(flat[:: _stride(len(flat))])


def _stride(count: int) -> int:
    """Returns an odd stride, which does not stay in one column."""
    return 1 if count <= _WHOLE_ELEMENTS else count // _SAMPLED_ELEMENTS | 1


def of_rows(array: Any) -> int:
    """Checksums a data set's array, whose first axis runs over the samples."""
    if kinds.is_tensor(array):
        array = _elements(array)
    is_small = array.nbytes <= _WHOLE_BYTES
    return whole(array if is_small else array[:: len(array) // _SAMPLED_ROWS | 1])


def of_table(table: Any) -> int:
    """Reads all of its numbers, and the text in some of its rows."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    arrays = [one.to_numpy() for one in columns if getattr(one.dtype, "kind", "") in "biuf"]
    rows = table.iloc[:: len(table) // _SAMPLED_ROWS | 1]
    return zlib.crc32(repr([[*map(of_rows, arrays)], rows.to_numpy().tolist()]).encode())


def _elements(tensor: Any) -> Any:
    tensor = tensor.detach()
    if tensor.is_sparse:
        return tensor._values()
    if tensor.is_nested or str(tensor.layout).startswith("torch.sparse"):
        return tensor.values()
    return tensor.int_repr() if tensor.is_quantized else tensor
