"""Installed outside the checkout, from a wheel and from a git URL."""

import json
import shutil
import sys

import pytest
from support import EXAMPLES, ROOT, run

BUILT_IN = "import numpy, opweld; print(opweld.__file__, opweld.ops.hadamard(numpy.arange(4.0)))"
WITH_TORCH = """
import json, sys
sys.path += json.loads(sys.argv[1])
import opweld, torch
x = torch.ones(1, requires_grad=True)
opweld.load("rescale").rescale(x, 3.0).backward()
print(opweld.__file__, x.grad.item(), torch.ops.demo.rescale(x, 2.0).item())
"""


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_install(tmp_path, how):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", tmp_path / "env é")
    interpreter, clean = tmp_path / "env é/bin/python", {"PYTHONPATH": ""}
    if how == "wheel":
        run(interpreter, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source, env=clean)
        (target,) = tmp_path.glob("opweld-*-cp311-abi3-linux_*.whl")
    else:
        author = "-c", "user.name=opweld", "-c", "user.email=opweld@example.invalid"
        for command in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
            run("git", *command, cwd=source)
        target = f"git+file://{source}"
    run(interpreter, "-m", "pip", "install", target, env=clean)
    shutil.rmtree(source)

    def output(*command, **env):
        return run(*command, cwd=tmp_path, env={**clean, **env}).stdout.strip()

    installed, _, result = output(interpreter, "-c", BUILT_IN, PATH="").partition(".py ")
    assert (installed.startswith(str(tmp_path)), result) == (True, "[ 6. -2. -4.  0.]")
    output(interpreter.with_name("opweld"), "new", "fresh")
    assert output(interpreter, "fresh/example.py") == "[-0.2  0.   3. ]"
    shutil.copytree(EXAMPLES / "rescale", tmp_path / "rescale")
    assert output(interpreter, "-c", WITH_TORCH, json.dumps(sys.path)) == f"{installed}.py 3.0 2.0"
