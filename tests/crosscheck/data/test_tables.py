"""A table reads the same as a clean one, or is refused with its cause and its line."""

import numpy as np
import pytest

from crosscheck.common.limits import MAX_TABLE_BYTES
from crosscheck.data.datasets import load_dataset
from crosscheck.data.reading import Reading

CLEAN = "a,b,kind\n1.5,-2,1\n0.25,1200,0\n"
X, Y = [[1.5, -2], [0.25, 1200]], [1, 0]
NAMED = "a,b,kind\n1.5,-2,cat\n0.25,1200,dog\n"


def read(folder, content, outputs=2, shape=(2,), names=(), **options):
    path = folder / "data.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    reading = Reading(**{"label": "kind"} | options)
    return load_dataset(path, shape, outputs, names=names, reading=reading)


SAME = {
    "clean": (CLEAN, {}),
    "Excel": ("\ufeff" + CLEAN.replace("\n", ",\r\n") + ",,,\r\n", {}),
    "old Mac": (CLEAN.replace("\n", "\r"), {}),
    "German Excel": ("a, in m;b;kind\n1,5;-2;1\n0,25;1200;0", {}),
    "quoted decimal commas": ('"a;m",b,kind\n"1,5",-2,1\n"0,25",1200,0', {}),
    "Unicode text": (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
    "pandas": (",a,b,kind\n7,1.5,-2.0,1.0\n3,0.25,1.2e3,0.0\n", {}),
    "pandas twice": ("Unnamed: 0,0,1,kind\n0,1.5,-2,True\n1,0.25,1200,False\n", {}),
    "R": ('"","a","b","kind"\n"Fiat 128",1.5,-2,TRUE\n"2",0.25,1200,FALSE\n', {}),
    "padded": ("\n a , b , Kind \n\n 1.5 , -2 , 1 \n  \n.25, +1200,0\n\n", {}),
    "signs": ("kind,a,b\n+1,1.5,-2\n-1,0.25,1200\n", {}),
    "names": (NAMED, {"classes": ("dog", "cat")}),
    "the network's names": (NAMED, {"names": ("dog", "cat")}),
    "numbers as names": (CLEAN.replace(",1\n", ",2\n").replace(",0\n", ",1\n"), {"classes": "12"}),
    "chosen": ('kind,b,note,a\n1,-2,"x,\ny",1.5\n0,1200,,0.25\n', {"columns": ("a", "b")}),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_reads_as_the_clean_one(name, tmp_path):
    content, options = SAME[name]
    data = read(tmp_path, content, **options)
    assert (data.x.tolist(), data.y.tolist()) == (X, Y)


REFUSED = {
    "line 1 is not utf-8 text; .* --encoding": (CLEAN.encode("utf-16"), {}),
    "line 1 holds a zero byte": (CLEAN.encode("utf-16-le"), {}),
    "line 3 is not utf-8": (NAMED.replace("dog", "café").encode("cp1252"), {}),
    "no encoding 'latin-x'": (CLEAN, {"encoding": "latin-x"}),
    "line 2 has '1.5' .* but line 3 has '1,200'": (CLEAN.replace("1200", '"1,200"'), {}),
    "line 2 has '1,200' .* may mark thousands": ('a,b,kind\n3,"1,200",1', {}),
    "line 2 has '1.200' .* may mark thousands": ("a;b;kind\n3;1.200;1", {}),
    "line 3 has '1 200' .* not a plain number": ("a,b,kind\n1,2,0\n3,1 200,1", {}),
    "line 3 has '25%' in the column 'a'": (CLEAN.replace("0.25", "25%"), {}),
    "line 3 has '1_200'": (CLEAN.replace("1200", "1_200"), {}),
    "line 3 has '1e999'": (CLEAN.replace("1200", "1e999"), {}),
    "line 3 has '' .* missing value": ("a,b,kind\n1,2,0\n,1 2,1", {}),
    "line 2 has 'NA' .* missing value": (CLEAN.replace("-2", "NA"), {}),
    "line 3 has no label": (CLEAN.replace(",0\n", ",\n"), {}),
    "line 3 has 4 cell": (CLEAN.replace("1200", "1,200"), {}),
    "line 3 is not CSV": (CLEAN.replace("0.25", '"0.25'), {}),
    "line 1 has 'a' twice": (CLEAN.replace("b", "a"), {}),
    "line 1 has 'kind' twice": (CLEAN.replace("b", "kind"), {}),
    "column 2, which has no name": (CLEAN.replace("b", ""), {}),
    "'7' in column 2": (",Unnamed: 0,a,kind\n0,7,1.5,1\n", {}),
    "column 1, which has no name": (CLEAN.replace("a", ""), {}),
    "line 1 has the number '1.5'": (CLEAN[9:], {"label": "1"}),
    "line 1 has the number '0'": ("0,1\n2,3\n", {"label": None, "outputs": None}),
    "line 1 has no column 'kind'": ("Results,,\n" + CLEAN, {}),
    "line 4 starts with 'Total'": (
        ",a,b\n1,2,3\n2,4,5\nTotal,6,8",
        {"label": None, "outputs": None},
    ),
    "name the labels' one with --label": (CLEAN, {"label": None}),
    "named twice": (CLEAN, {"columns": ("a", "kind")}),
    "3 column.* the network takes 2": ("id,a,b,kind\n1,2,3,0\n", {}),
    "1 column.* the network takes 2": ("a\n1\n2\n", {"label": None, "outputs": None}),
    "line 2 has the label 'cat'.* --classes": (NAMED, {}),
    "line 3 has the label 'dog'": (NAMED, {"classes": ("cat", "Dog")}),
    "repeat a label": (CLEAN, {"classes": ("1", "1.0")}),
    "orders its classes as": (NAMED, {"names": ("dog", "cat"), "classes": ("cat", "dog")}),
    "--classes has 3": (NAMED, {"classes": ("cat", "dog", "eel")}),
    "line 4 has the label -1 ": (CLEAN + "1,2,-1\n", {"outputs": 1}),
    "no examples": ("a,b,kind\n", {}),
    "is empty": ("\n", {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_doubtful_table_is_refused(cause, tmp_path):
    content, options = REFUSED[cause]
    with pytest.raises(ValueError, match=cause) as caught:
        read(tmp_path, content, **options)
    assert "; " in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_note_gives_the_order_of_the_inputs(tmp_path):
    data = read(tmp_path, ",b,a\n0,1,2\n", outputs=None, label=None)
    assert data.x.tolist() == [[1, 2]]
    assert "'b', 'a', in that order; the first column is taken as row names" in data.notes[0]


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "large.csv").open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match="larger than 256 MiB"):
        load_dataset(tmp_path / "large.csv", (2,), None)


def test_a_row_of_pixels_may_have_its_channels_last(tmp_path):
    image = np.arange(12).reshape(3, 2, 2)
    pixels = ",".join(map(str, image.transpose(1, 2, 0).ravel()))
    content = f"kind,{','.join(f'p{i}' for i in range(12))}\n1,{pixels}\n"
    np.testing.assert_array_equal(
        read(tmp_path, content, 2, (3, 2, 2), channels_last=True).x, [image]
    )
