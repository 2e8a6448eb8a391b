"""Reads labelled examples from an .npz file or a folder of MNIST-format IDX files."""

import gzip
import io
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]

_IDX_PREFIXES = {"test": "t10k", "train": "train"}
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGED = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_SAVE = "save the data with numpy.savez(path, x=examples, y=labels)"


@dataclass(frozen=True, eq=False)
class Dataset:
    x: NDArray[np.float64]  # (n, *shape)
    y: NDArray[np.int64]  # (n,)
    indices: NDArray[np.int64]  # (n,), the examples' positions in the file
    notes: tuple[str, ...]  # how the values were scaled, for the user to see


def load_dataset(
    path: str | os.PathLike[str],
    shape: Shape,
    classes: int,
    *,
    pixel_scale: float | None = None,
    split: str = "test",
    select: str | None = None,
    most: int | None = None,
    names: Sequence[int | str] = (),
) -> Dataset:
    """Examples for a network that takes `shape` and has `classes` outputs.

    Values are divided by `pixel_scale`: by default, bytes by 255 and all else by 1. `split` picks
    the "test" or "train" files of a folder. `select` is "A:B" (B excluded, either end optional) or
    one index; without it, the first `most` are taken. `names` are the labels of the classes, if
    the network gives them. Raises ValueError, with one line that gives the cause and the remedy.
    """
    if split not in _IDX_PREFIXES:
        raise ValueError(f"there is no split '{split}'; choose 'test' or 'train'")
    if pixel_scale is not None and not 0 < pixel_scale < math.inf:
        raise ValueError(f"--pixel-scale is {pixel_scale:g}; give a positive number, such as 255")
    path = Path(path)
    if split != "test" and path.is_file():
        raise ValueError(f"{path}: an .npz file has no splits; leave out --split")
    try:
        x, y = read_arrays(path, split)
        x, y = _paired(x, y, tuple(shape))
        indices = selection(select, len(x))[: most if select is None else None]
        divisor, notes = _scaling(x.dtype, pixel_scale)
        examples = _finite(x[indices], indices).reshape(-1, *shape) / divisor
        return Dataset(examples, _labels(y[indices], indices, classes, names), indices, notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_arrays(path: Path, split: str) -> tuple[NDArray, NDArray]:
    """x and y as they are stored."""
    if not path.is_dir():
        return _read_npz(path)
    images = _idx_file(path, f"{_IDX_PREFIXES[split]}-images", 3)
    labels = _idx_file(path, f"{_IDX_PREFIXES[split]}-labels", 1)
    return _read_idx(images), _read_idx(labels)


def _read_npz(path: Path) -> tuple[NDArray, NDArray]:
    with open_npz(path, f"{_SAVE}, or give a folder of IDX files") as archive:
        if not {"x", "y"} <= set(archive):
            found = ", ".join(map(repr, archive)) or "nothing"
            raise ValueError(f"needs the arrays 'x' and 'y' but holds {found}; {_SAVE}")
        return read_array(archive, "x"), read_array(archive, "y")


def open_npz(path: Path, remedy: str) -> np.lib.npyio.NpzFile:
    """`remedy` says how to save the file that is wanted."""
    if not path.exists():
        raise ValueError(f"no such file or folder; {remedy}")
    try:
        # Not numpy.load, which answers a checkpoint with the advice to unpickle it.
        archive = np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes()), allow_pickle=False)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); give a readable file") from None
    except _DAMAGED:
        raise ValueError(f"is cut short or is not an .npz archive; {remedy}") from None
    if any(key.endswith("/data.pkl") for key in archive):
        raise ValueError(f"is a PyTorch checkpoint, not an .npz archive; {remedy}")
    return archive


def read_array(archive: np.lib.npyio.NpzFile, key: str, text: bool = False) -> NDArray:
    try:
        array = np.asarray(archive[key])
    except (*_DAMAGED, TokenError):
        raise ValueError(f"'{key}' is damaged; copy or save the file again") from None
    except ValueError:
        raise ValueError(
            f"'{key}' holds Python objects or is damaged; save it as one array of numbers"
        ) from None
    numbers = "biufU" if key == "y" else "biuf"  # Labels may be words.
    if array.dtype.kind not in ("US" if text else numbers):
        wanted = "a string" if text else "an array of real numbers"
        raise ValueError(f"'{key}' has dtype {array.dtype}; save it as {wanted}")
    return array


def _idx_file(folder: Path, stem: str, rank: int) -> Path:
    names = [f"{stem}{mark}idx{rank}-ubyte{packed}" for packed in ("", ".gz") for mark in "-."]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise ValueError(
        f"has no {names[0]} or {names[0]}.gz; give the folder that holds it, or an .npz file"
    )


def _read_idx(path: Path) -> NDArray:
    """Two zero bytes, a type code, a rank, the lengths and the values, all big-endian."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        code, rank = struct.unpack_from(">2xBB", content)
        lengths = struct.unpack_from(f">{rank}I", content, 4)
        return np.frombuffer(content, _IDX_DTYPES[code], offset=4 + 4 * rank).reshape(lengths)
    except PermissionError:
        raise ValueError(f"{path.name} cannot be read; check its permissions") from None
    except (*_DAMAGED, KeyError, ValueError, struct.error):
        raise ValueError(f"{path.name} is cut short or is not IDX; download it again") from None


def _paired(x: NDArray, y: NDArray, shape: Shape) -> tuple[NDArray, NDArray]:
    """`x` and `y` with one example on each row, in a layout that reshapes to `shape`."""
    x, y = np.atleast_1d(x, y)
    if not len(x):
        raise ValueError("holds no examples; save at least one")
    if y.size == 1 and len(x) > 1 and _fits(x.shape, shape):
        x = x[None]  # one example, saved without an axis for the examples
    if not _fits(x.shape[1:], shape):
        reordered = sorted(_long_axes(x.shape[1:])) == sorted(_long_axes(shape))
        remedy = "reorder the axes with numpy.transpose" if reordered else "save x in that shape"
        raise ValueError(
            f"x has shape {x.shape} but the network takes ({', '.join(map(str, ('n', *shape)))}); "
            f"{remedy}"
        )
    if len(x) != len(y):
        raise ValueError(f"has {len(x)} examples but {len(y)} labels; save one label for each")
    return x, y


def _fits(saved: Shape, wanted: Shape) -> bool:
    """Whether reshaping is safe: only axes of length 1 differ, or the order cannot be in doubt."""
    saved, wanted = _long_axes(saved), _long_axes(wanted)
    # A flat network leaves open whether colours come first or last, but a grey image has one order.
    flat = len(saved) == 1 or (len(wanted) == 1 and len(saved) == 2)
    return saved == wanted or (flat and math.prod(saved) == math.prod(wanted))


def _long_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def selection(select: str | None, count: int) -> NDArray[np.int64]:
    match = re.fullmatch(r"\s*(?:(\d+)|(\d*)\s*:\s*(\d*))\s*", ":" if select is None else select)
    if not match:
        raise ValueError(f"--select {select!r} is malformed; write A:B, such as 0:10, or one index")
    single, first, end = match.groups()
    start = int(single or first or 0)
    stop = start + 1 if single else int(end or count)
    if start >= count or stop > count:
        raise ValueError(f"--select {select!r} goes past the {count} examples; stay in 0:{count}")
    if start >= stop:
        raise ValueError(f"--select {select!r} is empty; A:B excludes B, so make B larger than A")
    return np.arange(start, stop, dtype=np.int64)


def _scaling(dtype: np.dtype, pixel_scale: float | None) -> tuple[float, tuple[str, ...]]:
    if pixel_scale is not None:
        return pixel_scale, (f"values are divided by {pixel_scale:g}, as --pixel-scale says",)
    if dtype == np.uint8:
        return 255, ("pixels are bytes and are divided by 255; --pixel-scale sets another divisor",)
    if dtype.kind in "iu":
        return 1, (f"{dtype.name} values are taken as they are; --pixel-scale 255 divides them",)
    return 1, ()


def _finite(x: NDArray, indices: NDArray) -> NDArray[np.float64]:
    x = np.ascontiguousarray(x, np.float64)
    bad = ~np.isfinite(x).reshape(len(x), -1).all(1)
    if bad.any():
        raise ValueError(f"example {indices[bad][0]} holds NaN or infinity; mend it or remove it")
    return x


def _labels(
    y: NDArray, indices: NDArray, classes: int, names: Sequence[int | str]
) -> NDArray[np.int64]:
    rows = y.reshape(len(y), -1)
    if names and rows.shape[1] == 1:
        return _positions(rows[:, 0].tolist(), indices, names)
    if y.dtype.kind == "U":
        raise ValueError(f"'y' has dtype {y.dtype}; save it as an array of real numbers")
    if rows.shape[1] == 1:
        labels = rows[:, 0]
    elif rows.shape[1] == classes:
        bad = ((rows == 1).sum(1) != 1) | ((rows == 0).sum(1) != classes - 1)
        if bad.any():
            raise ValueError(
                f"the label of example {indices[bad][0]} is not one-hot; save y as class numbers"
            )
        labels = rows.argmax(1)
        if names:  # The columns of one-hot labels are in sorted order.
            return _positions([sorted(names)[label] for label in labels], indices, names)
    else:
        raise ValueError(
            f"each label has shape {y.shape[1:]} but the network has {classes} classes; "
            "save y as one class number for each example"
        )
    bad = ~np.isin(labels, np.arange(classes))
    if bad.any():
        raise ValueError(
            f"example {indices[bad][0]} has the label {labels[bad][0]} but the network has "
            f"{classes} classes; use whole numbers from 0 to {classes - 1}"
        )
    return labels.astype(np.int64)


def _positions(labels: list, indices: NDArray, names: Sequence[int | str]) -> NDArray[np.int64]:
    positions = {name: position for position, name in enumerate(names)}
    for example, label in zip(indices, labels, strict=True):
        if label not in positions:
            raise ValueError(
                f"example {example} has the label {label!r}; use the network's own labels, "
                f"which are {', '.join(map(repr, names))}"
            )
    return np.array([positions[label] for label in labels], np.int64)
