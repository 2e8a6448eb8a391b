"""Fetching MNIST, from a server on the loopback interface."""

import gzip
import hashlib
import json
import struct
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
from typer.testing import CliRunner

from crosscheck import cli
from crosscheck.train import download

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Its URL and its folder. It holds six training and four test images, and their checksums."""
    served = tmp_path / "served"
    served.mkdir()
    for prefix, n in (("train", 6), ("t10k", 4)):
        for name, content in {
            f"{prefix}-images-idx3-ubyte": struct.pack(">4I", 0x803, n, 4, 4)
            + bytes(range(16 * n)),
            f"{prefix}-labels-idx1-ubyte": struct.pack(">2I", 0x801, n) + b"\0\1" * (n // 2),
        }.items():
            (served / f"{name}.gz").write_bytes(gzip.compress(content))
            monkeypatch.setitem(download.CHECKSUMS, name, hashlib.sha256(content).hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=served)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", served
        server.shutdown()


def test_train_downloads_once_and_evaluates_on_the_test_files(mirror, tmp_path):
    (url, served), folder = mirror, tmp_path / "mnist"
    words = ["train", "cnn", "--data", folder, "--out", tmp_path / "run", "--mirror", url]
    options = ["--download", "--eps", "0.01", "--epochs", "1", "--json"]
    result = CliRunner().invoke(cli.app, [*map(str, words), *options])
    assert result.exit_code == 0, result.output
    scores = json.loads(result.stdout)
    assert (scores["split"], scores["examples"]) == ("test", 4)
    (folder / IMAGES).unlink()
    (served / f"{IMAGES}.gz").rename(folder / f"{IMAGES}.gz")  # a packed file counts too
    for file in served.iterdir():
        file.unlink()
    download.download_mnist(folder, url)
    assert not (folder / IMAGES).exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(gzip.compress(b"other")), "does not match"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot be fetched"),
        (lambda path: path.write_text("<html>Log in</html>"), "cannot be fetched"),
        (lambda path: path.unlink(), "404"),
    ],
)
def test_a_bad_download_is_not_kept(mirror, tmp_path, spoil, message):
    (url, served), folder = mirror, tmp_path / "mnist"
    spoil(served / f"{LABELS}.gz")
    with pytest.raises(ValueError, match=message):
        download.download_mnist(folder, url)
    assert [path.name for path in folder.glob("t*")] == [IMAGES]


def test_a_file_of_the_users_is_never_replaced(mirror, tmp_path):
    (tmp_path / LABELS).write_bytes(b"mine")
    with pytest.raises(ValueError, match="delete it to fetch it again"):
        download.download_mnist(tmp_path, mirror[0])
    assert (tmp_path / LABELS).read_bytes() == b"mine"


def test_the_checksums_are_those_of_mnist(data):
    for name, checksum in download.CHECKSUMS.items():
        content = gzip.decompress((data / "mnist" / f"{name}.gz").read_bytes())
        assert hashlib.sha256(content).hexdigest() == checksum
        assert len(content) < download.MAX_BYTES
