"""Makes JAX and `torch.compile` write each file of the compile cache whole, or not at all.

Both write in place, and take any file that exists for a finished one. So a kill would spoil an
entry for good, and one instance might read what another is still writing.
"""

from __future__ import annotations

import os

from podrun_imports import after_import

# To import typing would slow every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _beside(path: object) -> str:
    folder, name = os.path.split(str(path))
    return os.path.join(folder, f"unfinished-{os.urandom(8).hex()}-{name[-100:]}")


def _mend_jax(module: Any) -> None:
    usual = module.LRUCache.put

    def put(cache: Any, key: str, value: bytes) -> None:
        if cache.eviction_enabled or "://" in str(cache.path):
            return usual(cache, key, value)  # type: ignore[no-any-return]
        target = cache.path / f"{key}{module._CACHE_SUFFIX}"
        with open(unfinished := _beside(target), "wb") as file:
            file.write(value)
        os.replace(unfinished, target)

    module.LRUCache.put = put


def _mend_inductor(module: Any) -> None:
    import copy

    usual = module.CppBuilder.build

    def build(builder: Any) -> None:
        target, twin = builder.get_target_file_path(), copy.copy(builder)
        if target not in getattr(builder, "_output", ""):
            return usual(builder)  # type: ignore[no-any-return]
        twin._output = builder._output.replace(target, unfinished := _beside(target))
        usual(twin)
        os.replace(unfinished, target)

    module.CppBuilder.build = build


after_import["jax._src.lru_cache"] = _mend_jax
after_import["torch._inductor.cpp_builder"] = _mend_inductor
