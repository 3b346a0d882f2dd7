"""Reads Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando, MIT licence)."""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    if not path.is_file():
        sys.exit(f"{path} is missing; install Debian's dataset-fashion-mnist, or give --data")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def load(folder: Path, part: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Images of one channel, with values from 0 to 1, and their labels."""
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", header_bytes=16)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", header_bytes=8)
    return np.divide(images.reshape(-1, 1, 28, 28), 255, dtype=np.float32), labels.astype(np.int64)
