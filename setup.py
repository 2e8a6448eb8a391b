"""Builds the optional CPU kernel. Everything else is in pyproject.toml."""

import sys
import sysconfig
import zlib
from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("fastdual/boxes/kernel")
FILES = [KERNEL / "rows.cpp", *sorted(KERNEL.glob("*.h"))]
CHECKSUM = zlib.crc32(b"".join(file.read_bytes() for file in FILES))
# On Linux torch's threads are OpenMP's, and the kernel shares them. Elsewhere it takes one.
THREADS = ["-fopenmp"] if sys.platform == "linux" else []
# The kernel uses no Python API, so one build fits every version that has the stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "fastdual.boxes.kernel._rows",
            [FILES[0].as_posix()],
            depends=[file.as_posix() for file in FILES[1:]],
            define_macros=[("SOURCE_CHECKSUM", str(CHECKSUM))],
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=fast", *THREADS],
            extra_link_args=THREADS,
            optional=True,
            py_limited_api=STABLE_ABI,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
