"""A `scalar` attribute takes any number that a double holds, in the hosts that keep it as text or
in a narrower type."""

import numpy as np
import paddle
import pytest
from onnx_host.runner import run_in_onnxruntime, run_node
from support import write

import opweld

SPEC = "op Fill { input x : tensor<float64>  output y : tensor  attr value : scalar = inf }"
VALUES = [True, -3, 0.1, 2**53, -(2**63), -np.inf]
X = np.zeros(1)


@pytest.fixture(scope="module")
def lib(tmp_path_factory):
    lib = opweld.load(write(tmp_path_factory.mktemp("scalars"), {"scalars.op": SPEC}))
    lib.fill.kernel(lambda x, y, value: y.fill(value))
    return lib


def test_paddle(lib, tmp_path):
    def model(x):
        return [lib.fill(x), *(lib.fill(x, value) for value in VALUES)]

    x, spec = paddle.to_tensor(X), [paddle.static.InputSpec([None], "float64")]
    assert [y.item() for y in model(x)] == [np.inf, *VALUES]
    paddle.jit.save(paddle.jit.to_static(model, spec, full_graph=True), str(tmp_path / "m"))
    assert [y.item() for y in paddle.jit.load(str(tmp_path / "m"))(x)] == [np.inf, *VALUES]
    with pytest.raises(opweld.ValidationError, match="exact as a 64-bit float"):
        lib.fill(x, 2**53 + 1)


def test_onnx_runtime(lib):
    for value in VALUES[:-1]:
        assert run_in_onnxruntime(lib, "Fill", [X], {"value": value})[0].item() == value
    assert run_node(lib, "Fill", [X], [X.dtype])[0].item() == np.inf
    for value in (0.5, -3, 2**53):  # as FLOAT and INT attributes of the node
        assert run_node(lib, "Fill", [X], [X.dtype], value=value)[0].item() == value
    with pytest.raises(Exception, match="exact as a 64-bit float"):
        run_node(lib, "Fill", [X], [X.dtype], value=2**53 + 1)
