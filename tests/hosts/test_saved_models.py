"""Paddle and JAX files outlive changes to an op.

The files in fixtures/evolution/saved were written with version 1. Every release must read them.
"""

import sys

import jax
import numpy as np
import paddle
import pytest
from support import ROOT, python

import opweld

HERE = ROOT / "tests" / "hosts"
FIXTURES = ROOT / "tests" / "fixtures" / "evolution"
# Version 3 has renamed scale, changed bias's default, deprecated negate and dropped twice.
CALLS = [{}, {"scale": 0.1}, {"bias": 1.0, "negate": True}, {"scale": 3.0, "twice": True}]
RESULTS = [[1.0], [0.1], [0.0], [6.0]]


def save(host, function, path, vjp_order=1):
    if host == "jax":
        spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float64)
        with jax.enable_x64(), jax._src.config.traceback_in_locations_limit(0):
            saved = jax.export.export(jax.jit(function))(spec).serialize(vjp_order)
        path.with_suffix(".jax").write_bytes(saved)
    else:
        spec = [paddle.static.InputSpec([None], "float64")]
        paddle.jit.save(paddle.jit.to_static(function, spec, full_graph=True), str(path))


def load_and_run(host, path):
    """The results for [1.0], and the gradient of their sum."""
    if host == "jax":
        with jax.enable_x64():
            call = jax.export.deserialize(bytearray(path.with_suffix(".jax").read_bytes())).call
            x = jax.numpy.ones(1)
            return [y.tolist() for y in call(x)], jax.grad(lambda x: sum(call(x))[0])(x).item()
    x = paddle.to_tensor(np.ones(1), stop_gradient=False)
    model = paddle.jit.load(str(path))
    model.train()
    results = model(x)
    sum(results).backward()
    return [y.tolist() for y in results], x.grad.item()


def calling(affine, inputs, calls):
    def model(x):
        return [affine(*[x] * inputs, **attrs) for attrs in calls]

    return model


@pytest.fixture(params=["paddle", "jax"])
def host(request):
    return request.param


def test_the_kept_files_give_the_old_results(host):
    opweld.load(FIXTURES / "new").register(host)
    assert load_and_run(host, FIXTURES / "saved" / host) == (RESULTS, pytest.approx(6.1))


def test_an_older_library_reads_what_it_can_and_names_the_version_it_lacks(host, tmp_path):
    new = opweld.load(FIXTURES / "new")
    calls = {"plain": {"gain": 2.0}, "times": {"times": 2}, "shift": {}}
    for name, attrs in calls.items():
        inputs = 2 if name == "shift" else 1
        save(host, calling(new.affine, inputs, [attrs, {}]), tmp_path / name, int(inputs == 1))
    code = """
        import pathlib, sys, opweld
        sys.path[:0] = sys.argv[1:3]
        from test_saved_models import FIXTURES, load_and_run
        opweld.load(FIXTURES / "old").register(sys.argv[3])
        for name in ("plain", "times", "shift"):
            try:
                print(load_and_run(sys.argv[3], pathlib.Path(sys.argv[4], name))[0])
            except Exception as error:
                print(*[line for line in str(error).splitlines() if "saved.Affine:" in line][-1:])
    """
    plain, times, shift = python(code, ROOT / "tests", HERE, host, tmp_path).splitlines()
    assert plain == "[[3.0], [2.0]]"
    assert "version 2" in times and "version 3" in shift


if __name__ == "__main__":  # how the kept files were made
    old = calling(opweld.load(FIXTURES / "old").affine, 1, CALLS)
    save(sys.argv[1], old, FIXTURES / "saved" / sys.argv[1])
