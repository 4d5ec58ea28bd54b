"""libopweld from Python: opening libraries and listing what they hold. Calls bypass this."""

from __future__ import annotations

import ctypes as c
import functools
import json
import os
from typing import Any, NamedTuple

from opweld._errors import BuildError, DispatchError, KernelError, SetupError, ValidationError

FOLDER = os.path.dirname(os.path.abspath(__file__))
RUNTIME = os.path.join(FOLDER, "libopweld.so")
MANIFEST_FORMAT = 1
# By opweld_status.
ERRORS: dict[int, type[Exception]] = {
    1: ValidationError,
    2: DispatchError,
    3: KernelError,
    4: MemoryError,
}


class _Library(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("error", c.c_char_p),
        ("package", c.c_char_p),
        ("manifest", c.c_char_p),
        ("isa", c.c_char_p),
    )


def load_native(path: str) -> c.CDLL:
    try:
        return c.CDLL(path)
    except OSError as error:
        raise SetupError(
            f"opweld's native code does not load ({error}). Install opweld with pip; "
            "in a checkout, run `make setup`."
        ) from None


@functools.cache
def runtime() -> c.CDLL:
    library = load_native(RUNTIME)
    for name, result, *parameters in (
        ("opweld_open", c.c_void_p, c.c_char_p),
        ("opweld_find", c.c_void_p, c.c_void_p, c.c_char_p),
        ("opweld_module_library", c.POINTER(_Library), c.c_void_p),
        ("opweld_last_error", c.c_char_p),
        ("opweld_isa", c.c_char_p),
    ):
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def last_error() -> str:
    return str(runtime().opweld_last_error().decode(errors="replace"))


def cpu_isa() -> str:
    name: bytes | None = runtime().opweld_isa()
    if name is None:
        raise SetupError(last_error())
    return name.decode()


class Module(NamedTuple):
    """An open library. The same file always gives the same handle."""

    handle: int
    path: str
    isa: str
    manifest: dict[str, Any]

    def function(self, op: str) -> int:
        return int(runtime().opweld_find(self.handle, op.encode()))


def open_module(path: str) -> Module:
    handle = runtime().opweld_open(os.fsencode(path))
    if not handle:
        raise BuildError(last_error())
    library = runtime().opweld_module_library(handle).contents
    return Module(handle, path, library.isa.decode(), read_manifest(library.manifest, path))


def read_manifest(text: bytes, path: str) -> dict[str, Any]:
    manifest: dict[str, Any] = json.loads(text)
    if manifest["format"] > MANIFEST_FORMAT:
        raise BuildError(
            f"cannot read {path}: it has format {manifest['format']}, and this opweld reads up to "
            f"{MANIFEST_FORMAT}; upgrade opweld"
        )
    return manifest
