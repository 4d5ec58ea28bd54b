"""Where the compiler and opweld's own files are, found without running anything."""

from __future__ import annotations

import os

from opweld._errors import SetupError

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
INCLUDE = os.path.join(PACKAGE, "include")


def find_program(name: str) -> str | None:
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = (os.path.abspath(os.path.join(folder, name)) for folder in folders)
    return next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)


def compiler_command() -> list[str]:
    """$CXX, which may hold arguments or a launcher, or else the first compiler on the path."""
    chosen = os.environ.get("CXX", "").strip()
    if not chosen:
        for name in ("c++", "g++", "clang++"):
            if path := find_program(name):
                return [path]
        raise SetupError("no C++ compiler was found; install g++ or clang++, or set CXX")
    if path := find_program(chosen):
        return [path]
    import shlex

    try:
        program, *arguments = shlex.split(chosen)
    except ValueError as error:
        raise SetupError(f"CXX is {chosen!r}: {error}") from None
    if path := find_program(program):
        return [path, *arguments]
    raise SetupError(f"CXX is {chosen!r}, but there is no such program")


def find_nvcc() -> str | None:
    """None if .cu files are to be left out: there is no nvcc, or OPWELD_CUDA is 0."""
    wanted = os.environ.get("OPWELD_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SetupError(f"OPWELD_CUDA must be 0 or 1, got {wanted!r}")
    if wanted == "0":
        return None
    if chosen := os.environ.get("CUDACXX"):
        if path := find_program(chosen):
            return path
        raise SetupError(f"CUDACXX is {chosen!r}, but there is no such program")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [*([f"{home}/bin/nvcc"] if home else []), "nvcc", "/usr/local/cuda/bin/nvcc"]
    path = next(filter(None, map(find_program, places)), None)
    if wanted and not path:
        raise SetupError("OPWELD_CUDA is 1, but nvcc was not found; set CUDA_HOME or CUDACXX")
    return path
