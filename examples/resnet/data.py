"""The data sets. A sample is a label and an image of bytes, with three channels."""

import argparse
import gzip
import os
import pickle
import random
import zlib
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.transforms import v2


class Samples(Dataset[tuple[Tensor, int]], Sized):
    pass


class DataError(Exception):
    pass


class Kind(NamedTuple):
    read: Callable[[Path, bool, int, bool], Samples]
    num_classes: int
    num_training_images: int
    usual_folder: Path
    source: str


class SmallImages(Samples):
    """In memory. Augmentation shifts them by up to `shift` pixels, and flips them."""

    def __init__(self, images: Any, labels: Any, size: int, shift: int | None) -> None:
        if len(images) != len(labels) or not 0 <= min(labels) <= max(labels) < 10:
            raise ValueError("its labels do not match its images")
        self.labels, self.size, self.shift = [*map(int, labels)], size, shift
        margin = (32 - images.shape[-1]) // 2 + (shift or 0)
        self.images = torch.nn.functional.pad(torch.tensor(images), [margin] * 4)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if self.shift is not None:
            top, left = (random.randint(0, 2 * self.shift) for _ in range(2))
            image = image[:, top : top + 32, left : left + 32]
            image = image.flip(-1) if random.random() < 0.5 else image
        if self.size != 32:
            image = v2.functional.resize(image, [self.size] * 2)
        return image.expand(3, -1, -1), self.labels[index]


def fashion_mnist(folder: Path, is_training: bool, size: int, is_augmented: bool) -> Samples:
    def read(name: str, header_bytes: int) -> Any:
        path = folder / f"{'train' if is_training else 't10k'}-{name}-ubyte"
        packed = path.with_suffix(".gz")
        content = path.read_bytes() if path.exists() else gzip.decompress(packed.read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read("images-idx3", header_bytes=16).reshape(-1, 1, 28, 28)
    return SmallImages(images, read("labels-idx1", 8), size, shift=2 if is_augmented else None)


class ArraysOnly(pickle.Unpickler):
    """Any other class could run code."""

    def find_class(self, module: str, name: str) -> Any:
        is_array = module.startswith("numpy") and name in ("_reconstruct", "ndarray", "dtype")
        if not is_array and (module, name) != ("_codecs", "encode"):
            raise ValueError(f"it holds a {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def cifar10(folder: Path, is_training: bool, size: int, is_augmented: bool) -> Samples:
    def rows(name: str) -> Any:
        """Each is a label and 3,072 bytes, from the binary version or from Python's."""
        if (binary := folder / f"{name}.bin").exists():
            return np.fromfile(binary, np.uint8).reshape(-1, 3073)
        with (folder / name).open("rb") as file:
            batch = ArraysOnly(file, encoding="bytes").load()
        return np.column_stack([np.uint8(batch[b"labels"]), batch[b"data"]])

    folder = next(iter(sorted(folder.glob("cifar-10-batches-*"))), folder)
    names = [f"data_batch_{number}" for number in range(1, 6)] if is_training else ["test_batch"]
    table = np.concatenate([rows(name) for name in names])
    images = table[:, 1:].reshape(-1, 3, 32, 32)
    return SmallImages(images, table[:, 0], size, shift=4 if is_augmented else None)


class ImageFolders(Samples):
    """`train` and `val` each have a folder for each class."""

    def __init__(self, root: Path, is_training: bool, size: int, is_augmented: bool) -> None:
        labels = {
            one.name: label for label, one in enumerate(_visible(root / "train", Path.is_dir))
        }
        held_out = "validation" if (root / "validation").is_dir() else "val"
        part = root / ("train" if is_training else held_out)
        folders = _visible(part, Path.is_dir)
        if strangers := [one.name for one in folders if one.name not in labels]:
            raise ValueError(f"{part} has the class {strangers[0]}, and `train` does not")
        if len(labels) > 1000:
            raise ValueError(f"it has {len(labels)} classes, and the model has 1,000")
        self.files = [(file, labels[one.name]) for one in folders for file in _images(one)]
        if loose := _visible(part, lambda file: file.suffix.lower() in IMG_EXTENSIONS):
            raise ValueError(f"{loose[0]} is in no class's folder")
        if not self.files:
            raise ValueError(f"{part} has no folders with images in them")
        augmented = [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]
        centred = [v2.Resize(size * 8 // 7), v2.CenterCrop(size)]
        self.transform = v2.Compose([*(augmented if is_augmented else centred), v2.PILToTensor()])

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        try:
            with Image.open(path) as file:
                image = file.convert("RGB")
        # Decoders raise errors of many kinds.
        except Exception as error:
            raise DataError(
                f"cannot read the image {path} ({error}); replace or remove it"
            ) from None
        return self.transform(image), label


def _visible(folder: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    return sorted(one for one in folder.iterdir() if one.name[0] != "." and is_wanted(one))


def _images(root: Path) -> list[str]:
    found = []
    for folder, folders, files in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "."]
        names = (name for name in files if name[0] != "." and name.lower().endswith(IMG_EXTENSIONS))
        found += [os.path.join(folder, name) for name in names]
    return sorted(found)


class Synthetic(Samples):
    """A few random images, over and over, so that loading takes no time."""

    def __init__(self, length: int, size: int, num_classes: int) -> None:
        generator, self.length = torch.Generator().manual_seed(0), length
        self.images = torch.randint(
            256, (61, 3, size, size), dtype=torch.uint8, generator=generator
        )
        self.labels = torch.randint(num_classes, (61,), generator=generator).tolist()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index % 61], self.labels[index % 61]


DATA_SETS = {
    "imagenet": Kind(
        *(ImageFolders, 1000, 1_281_167, Path("imagenet")),
        "register at https://image-net.org for ILSVRC 2012, and unpack it to train/CLASS/*.JPEG "
        "and val/CLASS/*.JPEG",
    ),
    "cifar10": Kind(
        *(cifar10, 10, 50_000, Path("cifar10")),
        "unpack the Python or the binary version from https://www.cs.toronto.edu/~kriz/cifar.html",
    ),
    "fashion-mnist": Kind(
        *(fashion_mnist, 10, 60_000, Path("/usr/share/datasets/fashion-mnist")),
        "install Debian's dataset-fashion-mnist, or fetch the four files from "
        "https://github.com/zalandoresearch/fashion-mnist",
    ),
}


def load(options: argparse.Namespace, is_training: bool) -> Samples:
    kind, size = DATA_SETS[options.dataset], options.image_size
    if options.synthetic_data:
        length = max(options.global_batch_size, kind.num_training_images * is_training)
        return Synthetic(length, size, kind.num_classes)
    folder = (options.dataset_path or kind.usual_folder).expanduser()
    try:
        return kind.read(folder, is_training, size, is_training and options.augmentation)
    except (OSError, ValueError, LookupError, EOFError, pickle.PickleError, zlib.error) as error:
        raise DataError(
            f"cannot read {options.dataset} in {folder} ({error}). To get it, {kind.source}; then "
            "give its folder as --dataset-path. Or try --synthetic-data"
        ) from None
