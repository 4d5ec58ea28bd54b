"""What the tests share."""

import math
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = ROOT / "examples"
PROJECTS = ROOT / "tests" / "projects"


def run(*command, env=None, check=True, timeout=600, **options):
    """Runs a program. `env` is added to this process's environment."""
    done = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python(code, *args, **options):
    """Runs code in a fresh interpreter, and returns what it printed."""
    return run(sys.executable, "-c", textwrap.dedent(code), *args, **options).stdout.strip()


def opweld_command(*args, **options):
    return run(sys.executable, "-m", "opweld", *args, check=False, **options)


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return folder


# What zoo.echo gives for its defaults; then other attributes, and what it gives for those.
ECHO_DEFAULTS = [-3, 0.1, 1, *'a"b é'.encode(), 100, 16, 1, 2, 0, 1, 2, 1, -1, -7, 1.5, -math.inf]
ECHO_EXAMPLE = (
    {
        "count": 2**40,
        "ratio": 3,
        "flag": False,
        "text": "\0中",
        "pick": "other",
        "kind": "int8",
        "sizes": (7,),
        "weights": [0.1, 2],
        "mask": [True, False],
        "words": [],
        "grid": [[], [4, 5]],
        "maybe": 0,
        "perhaps": None,
        "default": 1e-300,
    },
    [2**40, 3, 0, *"\0中".encode(), 2, 8, 7, 0.1, 2, 1, 0, -1, 5, 0, -8, 1e-300],
)


def need(program):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(program):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def leaf(*shape, dtype="float64"):
    """A random torch tensor that requires grad."""
    import torch  # which most tests do without

    return torch.randn(shape, dtype=getattr(torch, dtype), requires_grad=True)
