"""The Python bridges against real torch, and the recorded probe against real Paddle."""

import json
import sys
from pathlib import Path

import pytest
import support

from opweld.port import probe, python_bridges

SCRIPT = Path(__file__).parent / "same_on_both.py"
REFUSED = {
    "i.clone().div_(2)",
    "x.requires_grad_().add_(1)",
    "gradcheck(Wrong.apply, leaf(3))",
    "gradgradcheck(Once.apply, leaf(2))",
    "gradcheck(Doubled.apply, leaf(2).detach())",
    "overwritten()",
    "gradcheck(Short.apply, (leaf(2), 1))",
    "torch.ops.own.scaled(x, 3.0)",
    "torch.ops.own.scaled(x, other=1)",
    "torch.ops.own.absent(x)",
    "close(x, x + 1e-3)",
    "close(x, x.double())",
    "close(x, x[:1])",
    "close([x, 1], [x, 2])",
}


def test_bridged_paddle_answers_as_torch_does(tmp_path):
    files = python_bridges.render(python_bridges.fixes(), [])
    computing = ["allclose", *(f"Tensor.{m}" for m in ("scatter_add_", "clamp_", "gather", "sort"))]
    settings = {"modules": python_bridges.load_order(files), "computing": computing}
    support.write(tmp_path / "bridges", {**files, "bridges.json": json.dumps(settings)})
    fixes = [
        f for f in python_bridges.fixes() if f.module != "_build" and f.function != "custom_op"
    ]
    checks = [f"bool({fix.check})" for fix in fixes if fix.check]
    reference = support.run(sys.executable, SCRIPT, *checks)
    done = support.run(sys.executable, "-m", "bridges", SCRIPT, *checks, cwd=tmp_path)
    print(reference.stderr, done.stderr, file=sys.stderr)
    on_torch, on_paddle = json.loads(reference.stdout), json.loads(done.stdout)
    assert {
        text: (on_paddle[text], v) for text, v in on_torch.items() if on_paddle[text] != v
    } == {}
    assert {text for text, value in on_torch.items() if value == "error"} == REFUSED
    assert [check for check in checks if on_torch[check] is not True] == []


def test_the_recorded_probe_is_what_paddle_says():
    recorded, live = probe.read(probe.RECORDED), probe.current()
    assert not live.recorded
    assert live.data == recorded, "record it again: see docs/porting.md"


@pytest.mark.slow
def test_the_recorded_cpp_checks_are_what_paddle_does():
    measured = probe.measure(probe.paddle_folder())
    assert measured["cpp_checks"] == probe.read(probe.RECORDED)["cpp_checks"]
