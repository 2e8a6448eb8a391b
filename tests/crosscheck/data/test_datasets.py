import gzip
import struct
from importlib.resources import files

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosscheck.data.datasets import load_dataset
from crosscheck.data.reading import Reading

SHAPE, CLASSES = (1, 4, 5), 3
PIXELS = np.random.default_rng(0).integers(0, 256, (6, *SHAPE), dtype=np.uint8)
X, Y = PIXELS / 256, np.array([0, 2, 1, 1, 0, 2])  # These values are exact in every float type.


def npz(folder, x=X, y=Y):
    np.savez(folder / "data.npz", x=x, y=y)
    return folder / "data.npz"


def idx(folder, prefix="t10k", mark="-", suffix=""):
    for kind, array in (("images", PIXELS[:, 0]), ("labels", Y.astype(np.uint8))):
        content = struct.pack(f">2xBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()
        path = folder / f"{prefix}-{kind}{mark}idx{array.ndim}-ubyte{suffix}"
        path.write_bytes(gzip.compress(content) if suffix else content)
    return folder


def assert_holds(data, x, y):
    np.testing.assert_array_equal(data.x, x, strict=True)
    np.testing.assert_array_equal(data.y, y.astype(np.int64), strict=True)
    assert data.x.flags.c_contiguous
    assert data.x.flags.writeable


def assert_refused(path, pattern, shape=SHAPE, **options):
    with pytest.raises(ValueError, match=pattern) as caught:
        load_dataset(path, shape, CLASSES, **options)
    assert "\n" not in str(caught.value)
    assert "; " in str(caught.value), "a remedy follows the cause"


SPELLINGS = {
    "clean": {},
    "flat": {"x": X.reshape(6, -1)},
    "no channel axis": {"x": X[:, 0]},
    "channel last": {"x": X.transpose(0, 2, 3, 1)},
    "float32": {"x": X.astype(np.float32)},
    "float16": {"x": X.astype(np.float16)},
    "big-endian": {"x": X.astype(">f8"), "y": Y.astype(">i4")},
    "Fortran order": {"x": np.asfortranarray(X.reshape(6, -1))},
    "column of labels": {"y": Y[:, None]},
    "float labels": {"y": Y.astype(np.float32)},
    "one-hot": {"y": np.eye(CLASSES)[Y]},
    "boolean one-hot": {"y": np.eye(CLASSES, dtype=bool)[Y]},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_gives_the_clean_data(name, tmp_path):
    data = load_dataset(npz(tmp_path, **SPELLINGS[name]), SHAPE, CLASSES)
    assert_holds(data, X, Y)
    assert data.notes == ()


@pytest.mark.parametrize("x", [X[1], X[1, 0], X[1].ravel()], ids=np.shape)
def test_single_example_without_its_axis(x, tmp_path):
    assert_holds(load_dataset(npz(tmp_path, x, Y[1]), SHAPE, CLASSES), X[1:2], Y[1:2])


@pytest.mark.parametrize("shape", [(20,), (20, 1), (4, 5, 1)], ids=str)
def test_grey_images_fit_other_layouts(shape, tmp_path):
    assert_holds(load_dataset(npz(tmp_path), shape, CLASSES), X.reshape(6, *shape), Y)


@pytest.mark.parametrize(
    ("saved", "wanted", "remedy"),
    [
        ((4, 5, 3), (3, 4, 5), "numpy.transpose"),
        ((5, 4), (1, 4, 5), "numpy.transpose"),
        ((4, 5, 3), (60,), "in that shape"),
        ((2, 10), (1, 4, 5), "in that shape"),
        ((21,), (1, 4, 5), "in that shape"),
    ],
)
def test_other_layout_is_never_reshaped(saved, wanted, remedy, tmp_path):
    assert_refused(npz(tmp_path, np.zeros((6, *saved))), remedy, wanted)


@pytest.mark.parametrize(
    ("dtype", "pixel_scale", "divisor", "note"),
    [
        (np.uint8, None, 255, "divided by 255"),
        (np.uint8, 1, 1, "divided by 1,"),
        (np.float32, 255, 255, "divided by 255"),
        (np.int64, None, 1, "int64 values are taken as they are"),
    ],
)
def test_scaling_is_stated(dtype, pixel_scale, divisor, note, tmp_path):
    data = load_dataset(
        npz(tmp_path, PIXELS.astype(dtype)), SHAPE, CLASSES, pixel_scale=pixel_scale
    )
    assert_holds(data, PIXELS / divisor, Y)
    assert note in "".join(data.notes)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize(("split", "prefix"), [("test", "t10k"), ("train", "train")])
def test_idx_folder(split, prefix, mark, suffix, tmp_path):
    data = load_dataset(idx(tmp_path, prefix, mark, suffix), SHAPE, CLASSES, split=split)
    assert_holds(data, PIXELS / 255, Y)
    assert "divided by 255" in data.notes[0]


@pytest.mark.parametrize(
    ("select", "indices"),
    [(None, range(6)), (":", range(6)), ("1:3", [1, 2]), (":1", [0]), ("4:", [4, 5]), ("0", [0])],
)
def test_selection(select, indices, tmp_path):
    data = load_dataset(npz(tmp_path), SHAPE, CLASSES, select=select)
    assert data.indices.tolist() == list(indices)
    assert_holds(data, X[indices], Y[indices])


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        *(({"select": text}, "malformed") for text in ("", "a", "1-3", "-2:", "0:4:2", "1.5")),
        *(({"select": text}, "is empty") for text in ("2:2", "3:1", ":0")),
        *(({"select": text}, "past the 6 examples") for text in ("6", "6:", "0:7")),
        *(({"pixel_scale": scale}, "positive") for scale in (0, -1, np.nan, np.inf)),
        ({"split": "validation"}, "no split"),
    ],
    ids=str,
)
def test_bad_option(options, pattern, tmp_path):
    assert_refused(npz(tmp_path), pattern, **options)


def spoiled(array, value):
    array = array.astype(np.result_type(array, value))
    array[4] = value
    return array


BAD_ARRAYS = {
    "example 4 holds NaN": {"x": spoiled(X, np.nan)},
    "example 4 holds NaN or infinity": {"x": spoiled(X, -np.inf)},
    "example 4 has the label 3 ": {"y": spoiled(Y, 3)},
    "example 4 has the label -1 ": {"y": spoiled(Y, -1)},
    "example 4 has the label 0.5 ": {"y": spoiled(Y, 0.5)},
    "example 4 has the label nan": {"y": spoiled(Y, np.nan)},
    "example 4 is not one-hot": {"y": spoiled(np.eye(CLASSES)[Y], 1 / 3)},
    r"each label has shape \(4,\)": {"y": np.eye(4)[Y]},
    "6 examples but 5 labels": {"y": Y[:5]},
    "no examples": {"x": X[:0], "y": Y[:0]},
    "'x' holds Python objects": {"x": X.astype(object)},
    "'y' has dtype <U": {"y": Y.astype(str)},
    "'x' has dtype complex": {"x": X + 0j},
}


@pytest.mark.parametrize("pattern", BAD_ARRAYS)
def test_bad_arrays(pattern, tmp_path):
    assert_refused(npz(tmp_path, **BAD_ARRAYS[pattern]), pattern, select="2:")


def test_an_npy_file_takes_its_labels_from_another(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(X))
    np.save(tmp_path / "y.npy", np.array(["b", "c", "a"])[Y])
    reading = Reading(str(tmp_path / "y.npy"), classes=("b", "c", "a"))
    assert_holds(load_dataset(tmp_path / "x.npy", SHAPE, CLASSES, reading=reading), X, Y)
    assert_holds(load_dataset(tmp_path / "x.npy", SHAPE, None), X, Y[:0])
    assert_refused(tmp_path / "x.npy", "labels' file .* cannot be read", reading=Reading("no.npy"))


@pytest.mark.parametrize("damage", ["objects", "cut", "empty"])
def test_an_npy_file_is_never_unpickled_or_read_in_part(damage, tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, X.astype(object) if damage == "objects" else X)
    path.write_bytes(path.read_bytes()[: {"objects": None, "cut": -8, "empty": 0}[damage]])
    assert_refused(path, "holds Python objects, is cut short", reading=Reading("y.npy"))


@pytest.mark.parametrize("shape", [(3, 3, 3), (1, 3, 3, 3), (27,)])
def test_channels_move_to_the_front_by_a_flag(shape, tmp_path):
    images = np.random.default_rng(0).random((6, 3, 3, 3))
    path, reading = npz(tmp_path, images.transpose(0, 2, 3, 1)), Reading(channels_last=True)
    assert_holds(load_dataset(path, shape, CLASSES, reading=reading), images.reshape(6, *shape), Y)


def test_the_flag_transposes_no_grey_image_and_no_row(tmp_path):
    path, reading = npz(tmp_path, X[:, 0]), Reading(channels_last=True)
    assert_holds(load_dataset(path, SHAPE, CLASSES, reading=reading), X, Y)
    assert_refused(path, "for --channels-last", (20,), reading=reading)


def test_wrong_files(tmp_path):
    import torch

    assert_refused(tmp_path / "absent.npz", "absent.npz: no such file")
    assert_refused(tmp_path, "has no t10k-images-idx3-ubyte")
    assert_refused(idx(tmp_path) / "t10k-images-idx3-ubyte", "folder of IDX files")
    np.savez(tmp_path / "keys.npz", x_test=X, y_test=Y)
    assert_refused(tmp_path / "keys.npz", "holds 'x_test', 'y_test'")
    np.save(tmp_path / "x.npy", X)
    assert_refused(tmp_path / "x.npy", "holds no labels; give them in a second file")
    torch.save({"x": torch.zeros(1)}, tmp_path / "data.pt")
    assert_refused(tmp_path / "data.pt", "PyTorch checkpoint")


@given(st.data(), st.sampled_from(["npz", "idx", "idx.gz"]))
def test_file_cut_at_any_length(tmp_path_factory, choices, kind):
    folder = tmp_path_factory.mktemp("cut")
    path = npz(folder) if kind == "npz" else idx(folder, suffix=kind.removeprefix("idx"))
    victim = choices.draw(st.sampled_from(sorted(folder.iterdir())))
    content = victim.read_bytes()
    victim.write_bytes(content[: choices.draw(st.integers(0, len(content) - 1))])
    assert_refused(path, f"{victim.name}.* cut short")


def test_archive_with_a_changed_byte(tmp_path):
    content = bytearray(npz(tmp_path).read_bytes())
    content[400] ^= 1
    (tmp_path / "data.npz").write_bytes(content)
    assert_refused(tmp_path / "data.npz", "damaged")


def test_demo_digits_are_the_first_of_mnist(data):
    digits = load_dataset(files("crosscheck") / "demo_data" / "digits.npz", (1, 28, 28), 10)
    assert_holds(load_dataset(data / "mnist", (1, 28, 28), 10, select=":8"), digits.x, digits.y)
    assert digits.y.tolist() == [7, 2, 1, 0, 4, 1, 4, 9]
