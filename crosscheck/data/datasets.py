"""Reads examples from an .npz or .npy file, a table, or a folder of MNIST-format IDX files."""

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

from crosscheck.data.labels import class_numbers
from crosscheck.data.reading import AS_SAVED, KINDS, Reading, Stored
from crosscheck.data.tables import TABLE_SUFFIXES, read_table

Shape = tuple[int, ...]

_IDX_PREFIXES = {"test": "t10k", "train": "train"}
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_DAMAGED = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_SAVE = "save the data with numpy.savez(path, x=examples, y=labels)"


@dataclass(frozen=True, eq=False)
class Dataset:
    x: NDArray[np.float64]  # (n, *shape)
    y: NDArray[np.int64]  # (n,), or empty if no labels were wanted
    indices: NDArray[np.int64]  # (n,), the examples' positions in the file
    notes: tuple[str, ...]  # how the file was read, for the user to see


def load_dataset(
    path: str | os.PathLike[str],
    shape: Shape,
    outputs: int | None,
    *,
    pixel_scale: float | None = None,
    split: str = "test",
    select: str | None = None,
    most: int | None = None,
    names: Sequence[int | str] = (),
    reading: Reading = AS_SAVED,
) -> Dataset:
    """Examples for a classifier that takes `shape`. With `outputs` None, no labels are read.

    Values are divided by `pixel_scale`: by default, bytes by 255 and all else by 1. `split` picks
    the "test" or "train" files of a folder. `select` is "A:B" (B excluded, either end optional) or
    one index; without it, the first `most` are taken. `names` are the labels of the classes, if
    the network gives them. Raises ValueError, with one line that gives the cause and the remedy.
    """
    if split not in _IDX_PREFIXES:
        raise ValueError(f"there is no split '{split}'; choose 'test' or 'train'")
    if pixel_scale is not None and not 0 < pixel_scale < math.inf:
        raise ValueError(f"--pixel-scale is {pixel_scale:g}; give a positive number, such as 255")
    path, shape = Path(path), tuple(shape)
    if split != "test" and path.is_file():
        raise ValueError(f"{path}: a single file has no splits; leave out --split")
    try:
        stored = read_stored(path, split, reading, labelled=outputs is not None)
        x = _examples(stored, shape, reading.channels_last)
        indices = selection(select, len(x))[: most if select is None else None]
        divisor, scaled = _scaling(x.dtype, pixel_scale)
        examples = _finite(x[indices], indices).reshape(-1, *shape) / divisor
        labels, notes = np.zeros(0, np.int64), (*stored.notes, *scaled)
        if outputs is not None:
            labels = class_numbers(stored, indices, outputs, names, reading.classes)
        return Dataset(examples, labels, indices, notes)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def read_stored(path: Path, split: str, reading: Reading, labelled: bool = True) -> Stored:
    """The kind of file follows from its name."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise ValueError(f"no such file or folder; give {KINDS}")
    if path.is_file() and suffix in TABLE_SUFFIXES:
        return read_table(path, reading, labelled)
    if suffix in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ValueError("is not a table in plain text; save it as CSV")
    if reading.columns or reading.encoding:
        raise ValueError("is not a table; leave out --columns and --encoding")
    if suffix == ".npy":
        x = _read_npy(path, "x")
        if labelled and reading.label is None:
            raise ValueError("holds no labels; give them in a second file, as --label FILE.npy")
        return Stored(x, _read_npy(Path(str(reading.label)), "y") if labelled else None)
    if reading.label is not None:
        raise ValueError("is neither a table nor an .npy file; leave out --label")
    if not path.is_dir():
        return _read_npz(path, labelled)
    x = _read_idx(_idx_file(path, f"{_IDX_PREFIXES[split]}-images", 3))
    labels = f"{_IDX_PREFIXES[split]}-labels"
    return Stored(x, _read_idx(_idx_file(path, labels, 1)) if labelled else None)


def _read_npz(path: Path, labelled: bool) -> Stored:
    with open_npz(path, f"{_SAVE}, or give a .csv, an .npy or a folder of IDX files") as archive:
        if "x" not in archive or (labelled and "y" not in archive):
            wanted = "arrays 'x' and 'y'" if labelled else "array 'x'"
            found = ", ".join(map(repr, archive)) or "nothing"
            raise ValueError(f"needs the {wanted} but holds {found}; {_SAVE}")
        return Stored(read_array(archive, "x"), read_array(archive, "y") if labelled else None)


def _read_npy(path: Path, key: str) -> NDArray:
    which = f"the labels' file {path} " if key == "y" else ""
    try:
        # A map never unpickles, and claims no memory for a header that overstates the shape.
        array = np.asarray(np.lib.format.open_memmap(path, "r"))
    except OSError as error:
        raise ValueError(f"{which}cannot be read ({error.strerror}); give an .npy file") from None
    except (ValueError, OverflowError, TokenError):
        raise ValueError(
            f"{which}holds Python objects, is cut short or is not an .npy file; "
            "save one array of numbers with numpy.save"
        ) from None
    return _of_dtype(array, key)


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
    return _of_dtype(array, key, text)


def _of_dtype(array: NDArray, key: str, text: bool = False) -> NDArray:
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


def _examples(stored: Stored, shape: Shape, channels_last: bool) -> NDArray:
    """One example on each row, in a layout that reshapes to `shape`."""
    x = np.atleast_1d(stored.x)
    if not len(x):
        raise ValueError("holds no examples; save at least one")
    if stored.lines and x.shape[1] != math.prod(shape):
        raise ValueError(
            f"has {x.shape[1]} column(s) of inputs but the network takes {math.prod(shape)}; "
            "name the labels' column with --label, or the inputs' with --columns"
        )
    saved = _with_channels_last(shape, x.shape) if channels_last else shape
    is_single = stored.y is None or stored.y.size == 1
    if is_single and len(x) > 1 and _fits(x.shape, saved):
        x = x[None]  # one example, saved without an axis for the examples
    if not _fits(x.shape[1:], saved):
        remedy = "save x in that shape"
        if sorted(_long_axes(x.shape[1:])) == sorted(_long_axes(saved)):
            flag = "leave out" if channels_last else "give"
            remedy = f"{flag} --channels-last, or reorder the axes with numpy.transpose"
        raise ValueError(
            f"x has shape {x.shape} but the network takes ({', '.join(map(str, ('n', *saved)))})"
            f"{' with its channels last' if channels_last else ''}; {remedy}"
        )
    if stored.y is not None and len(x) != (labels := len(np.atleast_1d(stored.y))):
        raise ValueError(f"has {len(x)} examples but {labels} labels; save one label for each")
    return np.moveaxis(x.reshape(-1, *saved), -1, 1) if channels_last else x


def _with_channels_last(shape: Shape, stored: Shape) -> Shape:
    """The shape of one saved example. If the network is flat, only the file can tell it."""
    while len(shape) > 3 and shape[0] == 1:
        shape = shape[1:]
    if len(_long_axes(shape)) > 1:
        return (*shape[1:], shape[0])
    if len(stored) == 4 and math.prod(stored[1:]) == math.prod(shape):
        return stored[1:]
    raise ValueError(
        f"x has shape {stored} and the network takes {math.prod(shape)} values in a row; "
        "for --channels-last, save that many as (n, height, width, channels)"
    )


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
