"""libopweld from Python: opening libraries and listing what they hold. Calls bypass this."""

from __future__ import annotations

import ctypes as c
import functools
import json
import os
from typing import Any, NamedTuple

from opweld._errors import BuildError, DispatchError, KernelError, SetupError, ValidationError
from opweld._version import MANIFEST_FORMAT

FOLDER = os.path.dirname(os.path.abspath(__file__))
RUNTIME = os.path.join(FOLDER, "libopweld.so")
_STAMP = {"id", "opweld", "compiler", "target", "isas"}
# By opweld_status.
ERRORS: dict[int, type[Exception]] = {
    1: ValidationError,
    2: DispatchError,
    3: KernelError,
    4: MemoryError,
}


_BACKENDS = {1: "CPU", 2: "CUDA"}
_LAYOUTS = ("CONTIGUOUS", "STRIDED")


class _Op(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("name", c.c_char_p),
        ("flags", c.c_uint32),
        *((name, c.c_int32) for name in ("input_count", "output_count", "attr_count", "key_count")),
    )


class _Kernel(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("op", c.c_char_p),
        ("backend", c.c_int32),
        ("layout", c.c_int32),
        ("key", c.POINTER(c.c_uint32)),
        ("run", c.c_void_p),
        ("user_data", c.c_void_p),
        ("file", c.c_char_p),
        ("line", c.c_int32),
    )


class _Library(c.Structure):
    _fields_ = (
        ("struct_size", c.c_size_t),
        ("error", c.c_char_p),
        ("package", c.c_char_p),
        ("manifest", c.c_char_p),
        ("isa", c.c_char_p),
        ("op_count", c.c_int32),
        ("kernel_count", c.c_int32),
        ("ops", c.POINTER(c.POINTER(_Op))),
        ("kernels", c.POINTER(c.POINTER(_Kernel))),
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
        ("opweld_dtype_name", c.c_char_p, c.c_uint32),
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

    def kernels(self) -> list[dict[str, Any]]:
        library = runtime().opweld_module_library(self.handle).contents
        key_counts = {op[0].name: op[0].key_count for op in library.ops[: library.op_count]}
        return [
            {
                "op": k.op.decode(),
                "backend": _BACKENDS[k.backend],
                "layout": _LAYOUTS[k.layout],
                "dtypes": [
                    runtime().opweld_dtype_name(d).decode() for d in k.key[: key_counts[k.op]]
                ],
                "source": f"{os.fsdecode(k.file)}:{k.line}",
            }
            for k in (pointer[0] for pointer in library.kernels[: library.kernel_count])
        ]


def runs_here(target: str) -> bool:
    return target.startswith(os.uname().machine)


def open_module(path: str) -> Module:
    handle = runtime().opweld_open(os.fsencode(path))
    if not handle:
        raise BuildError(last_error())
    library = runtime().opweld_module_library(handle).contents
    return Module(handle, path, library.isa.decode(), read_manifest(library.manifest, path))


def read_manifest(text: bytes, path: str) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(text)
        if manifest["format"] > MANIFEST_FORMAT:
            raise BuildError(
                f"cannot read {path}: it has format {manifest['format']}, and this opweld reads "
                f"up to {MANIFEST_FORMAT}; upgrade opweld"
            )
        if "schema" in manifest and manifest["stamp"].keys() >= _STAMP:
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise BuildError(f"cannot read {path}: its manifest is damaged")
