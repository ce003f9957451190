"""Builds the CPU heap pool. It is optional: without it the package installs and works, more slowly."""

import sys
from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("src/superneurons/_backends/cpu/native")

pool = Extension(
    "superneurons._backends.cpu._pool",
    sources=sorted(path.as_posix() for path in NATIVE.glob("*.c")),
    depends=sorted(path.as_posix() for path in NATIVE.glob("*.h")),
    define_macros=[("_GNU_SOURCE", "1"), ("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=["-std=gnu11", "-O2", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)

setup(
    ext_modules=[pool] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
