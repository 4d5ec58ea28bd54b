"""Writing a user's files, so that each is either whole or untouched."""

from __future__ import annotations

import os
import shutil
import tempfile

from opweld._errors import SetupError


def locate(path: str) -> tuple[str, str]:
    """A file's real folder and its name."""
    return os.path.realpath(os.path.dirname(path)), os.path.basename(path)


def replace_file(path: str, data: bytes, like: str | None = None) -> None:
    """The file gets the permissions of `like`, or keeps its own. A symlink is followed."""
    target = os.path.realpath(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".opweld-", dir=os.path.dirname(target)) as folder:
            fresh = os.path.join(folder, "file")
            with open(fresh, "wb") as file:
                file.write(data)
            shutil.copymode(like or target, fresh)
            os.replace(fresh, target)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def copy_library(library: str, output: str | None) -> str:
    """`output` is a file or a folder; the default is the current folder."""
    name = os.path.basename(library)
    if output is None or os.path.isdir(output) or output.endswith(os.sep):
        output = os.path.join(output or "", name)
    try:
        if os.path.exists(output) and not _is_replaceable(output):
            raise SetupError(f"{output} exists and is not a library, so it was left alone")
        os.makedirs(os.path.dirname(output) or ".", exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot write {output}: {error.strerror}") from None
    with open(library, "rb") as file:
        replace_file(output, file.read(), like=library)
    return output


def _is_replaceable(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return b"\x7fELF".startswith(file.read(4))
