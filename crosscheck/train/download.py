"""Fetches MNIST's four files, and keeps only what matches its checksum."""

import gzip
import hashlib
import zlib
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from crosscheck.common.outputs import locked_folder, write_bytes
from crosscheck.common.terminal import tell

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# SHA-256 of the unpacked files, since mirrors pack them in different ways.
CHECKSUMS = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}
MAX_BYTES = 48_000_000  # more than the largest file
TIMEOUT = 60


def download_mnist(folder: Path, mirror: str) -> None:
    """Files that are there already are checked too, and never replaced."""
    missing = []
    for name, checksum in CHECKSUMS.items():
        present = [path for path in (folder / name, folder / f"{name}.gz") if path.exists()]
        if not present:
            missing.append(name)
        elif hashlib.sha256(_read(present[0])).hexdigest() != checksum:
            raise ValueError(
                f"{present[0]} does not match MNIST's checksum; delete it to fetch it again, "
                "or leave out --download to use it as it is"
            )
    for name in missing:
        with locked_folder(folder):
            url = f"{mirror.rstrip('/')}/{name}.gz"
            tell(f"downloading {url}")
            content = _fetch(url)
            if hashlib.sha256(content).hexdigest() != CHECKSUMS[name]:
                raise ValueError(f"{url} does not match MNIST's checksum; give another --mirror")
            write_bytes(folder / name, content)


def _read(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return file.read(MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be read ({error}); delete it to fetch it again") from None


def _fetch(url: str) -> bytes:
    try:
        with urlopen(url, timeout=TIMEOUT) as response, gzip.open(response) as file:
            return file.read(MAX_BYTES)
    except (OSError, EOFError, ValueError, HTTPException, zlib.error) as error:
        raise ValueError(
            f"{url} cannot be fetched ({error}); try again, or give another --mirror"
        ) from None
