"""Tells the kinds of value apart, without importing the libraries that define them."""

import random
import sys
from typing import Any

import numpy as np


def is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value) or is_instance(value, "jax", "Array")


def is_table(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series")


def is_typed_key(value: Any) -> bool:
    return is_instance(value, "jax", "Array") and str(value.dtype).startswith("key<")


def without_key_type(array: Any) -> Any:
    """Returns the numbers of a typed key of JAX, and any other array as it is."""
    return sys.modules["jax"].random.key_data(array) if is_typed_key(array) else array


def is_jax_key(value: Any) -> bool:
    """Whether it is a typed key of JAX, or a raw one: a pair of words."""
    if not is_instance(value, "jax", "Array"):
        return False
    return is_typed_key(value) or (str(value.dtype), value.shape) == ("uint32", (2,))


def is_scalar(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str | bytes | np.generic)


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and hasattr(type(value), "load_state_dict")


def is_generator(value: object) -> bool:
    """Whether it is a random generator with a state. `SystemRandom` has none."""
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    is_of_numpy = isinstance(value, np.random.Generator | np.random.RandomState)
    return is_of_numpy or is_instance(value, "torch", "Generator")


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, np.array(words, "u4"), gauss]
    return generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        version, words, gauss = state
        generator.setstate((version, tuple(words.tolist()), gauss))
    else:
        generator.set_state(state)
