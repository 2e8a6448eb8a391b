"""Reads a tool's claims from an .npz file, whose keys spell out the arguments of `audit`."""

from pathlib import Path
from typing import Any

import numpy as np

from crosscheck.data.datasets import open_npz, read_array

FORMAT_VERSION = 1
ARRAYS = ("lower", "upper", "C", "probe")
GROUPS = ("intermediate", "lines")
SAVE = "save the claims with numpy.savez(path, version=1, lower=..., upper=...)"


def read_claims(path: Path) -> dict[str, Any]:
    """Keyword arguments for `audit`, and "margins": whether C is to be made from the labels."""
    try:
        with open_npz(path, SAVE) as archive:
            version = _number(archive, "version", FORMAT_VERSION)
            if version != FORMAT_VERSION:
                raise ValueError(
                    f"has version {version:g}, not {FORMAT_VERSION}; use a newer dualcheck"
                )
            claims: dict[str, Any] = {"margins": bool(_number(archive, "margins", 0))}
            for key in archive:
                _add(claims, archive, key)
        if claims["margins"] and "C" in claims:
            raise ValueError("has both 'margins' and 'C'; save only one of them")
        if not claims.keys() & {"lower", "upper", *GROUPS}:
            raise ValueError(f"claims nothing; {SAVE}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return claims


def _add(claims: dict[str, Any], archive: np.lib.npyio.NpzFile, key: str) -> None:
    # The names of ONNX nodes have slashes of their own.
    group, _, rest = key.partition("/")
    name, _, field = rest.rpartition("/")
    if key in ARRAYS:
        claims[key] = read_array(archive, key)
    elif group in GROUPS and name:
        array = read_array(archive, key, text=field == "op")
        value = "".join(array.astype(str).flat) if field == "op" else array
        claims.setdefault(group, {}).setdefault(name, {})[field] = value
    elif key not in ("version", "margins"):
        raise ValueError(
            f"has the unknown key {key!r}; use version, margins, {', '.join(ARRAYS)}, "
            "intermediate/NAME/FIELD and lines/NAME/FIELD"
        )


def _number(archive: np.lib.npyio.NpzFile, key: str, default: float) -> float:
    array = read_array(archive, key) if key in archive else np.array(default)
    if array.size != 1:
        raise ValueError(f"'{key}' has shape {array.shape}; save it as one number")
    return float(array.item())
