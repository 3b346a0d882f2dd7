"""Takes state out of the user's objects, and puts it back in place."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from podrun import _native, _pytrees


def restore(state: Mapping[str, Any], saved: dict[str, Any]) -> None:
    for name, holder in state.items():
        if name not in saved:
            raise _native.CheckpointError(
                f"the checkpoint has no {name!r}; if it is of another program, choose another "
                "directory"
            )
        if hasattr(holder, "load_state_dict"):
            holder.load_state_dict(saved[name])
        elif isinstance(holder, np.random.Generator):
            holder.bit_generator.state = saved[name]
        elif isinstance(holder, MutableMapping):
            entries = {
                key: _pytrees.restored(f"{name}.{key}", value, holder.get(key))
                for key, value in saved[name].items()
            }
            holder.clear()
            holder.update(entries)
        elif _form(holder) == _form(saved[name]):
            (holder.detach() if hasattr(holder, "detach") else holder)[...] = saved[name]
        else:
            forms = f"{_form(saved[name])}, not {_form(holder)}"
            raise _native.CheckpointError(f"the checkpoint's {name!r} is {forms}")


def _form(array: Any) -> str:
    is_array = hasattr(array, "dtype")
    return f"{array.dtype} {list(array.shape)}" if is_array else f"a {type(array).__name__}"


def content(name: str, holder: Any) -> Any:
    if not isinstance(name, str) or name.startswith(("$", "podrun.")):
        raise ValueError(f"{name!r} cannot name a part of the state; take a plain word")
    if hasattr(holder, "load_state_dict"):
        return holder.state_dict()
    if isinstance(holder, np.random.Generator):
        return holder.bit_generator.state
    if isinstance(holder, MutableMapping):
        entries = {key: _pytrees.flattened(value) for key, value in holder.items()}
        return holder if all(entries[key] is holder[key] for key in holder) else entries
    if isinstance(holder, np.ndarray) or hasattr(holder, "detach"):
        return holder
    raise TypeError(
        f"{name!r} is a {type(holder).__name__}, which cannot be restored in place; "
        "put your own values in a dictionary, and give that"
    )
