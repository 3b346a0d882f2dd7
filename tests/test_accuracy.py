"""The examples, on all of Fashion-MNIST."""

import re

import pytest


@pytest.mark.parametrize(
    ("name", "back_end"),
    [
        ("ddp", ""),
        ("exact", ""),
        ("with_jax", ""),
        ("with_keras", "tensorflow"),
        ("with_keras", "jax"),
    ],
)
@pytest.mark.long
def test_an_example_learns(name, back_end, shell, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", back_end)
    done = shell(f"podrun run -n 2 python examples/fashion_mnist/{name}.py")
    assert float(re.findall(r"accuracy=([\d.]+)", done.stdout)[-1]) > 0.86
