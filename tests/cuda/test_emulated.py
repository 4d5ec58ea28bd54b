"""Runs the emulated_* tests, in processes whose CUDA driver and nvcc are the emulator's."""

import os
import runpy
import sys
from pathlib import Path

import pytest
from support import need, run

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    need("g++")
    folder = tmp_path_factory.mktemp("emulator")
    runpy.run_path(str(HERE / "emulator/toolkit.py"))["build"](folder)
    paths = [str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "EMULATOR_FOLDER": folder,
        "LD_LIBRARY_PATH": folder,
        "CUDACXX": folder / "nvcc",
        "OPWELD_CUDA": 1,
        "PYTHONPATH": os.pathsep.join([*paths, str(HERE.parent)]),
    }


@pytest.mark.parametrize("part", ["core", "kernels"])
def test_on_the_emulator(environment, part):
    options = "-q", "--noconftest", "-p", "no:cacheprovider", "--tb=short"
    done = run(
        sys.executable, "-m", "pytest", *options, HERE / f"emulated_{part}.py", env=environment
    )
    assert " passed" in done.stdout and "skipped" not in done.stdout
