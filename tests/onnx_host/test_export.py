"""torch.onnx.export, with no arguments for opweld's sake."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx_host.runner import session_of
from support import ECHO_EXAMPLE, write
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import opweld


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def export(function, args, **options):
    return torch.onnx.export(Model(function).eval(), args, verbose=False, **options).model_proto


def run(session, args):
    names = [x.name for x in session.get_inputs()]
    return session.run(None, {name: x.numpy() for name, x in zip(names, args, strict=True)})


def assert_same(session, function, args):
    found = run(session, args)
    expected = tree_leaves(function(*(x.clone() for x in args)))
    for y, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(y, wanted.numpy(), strict=True)


def test_the_whole_language_with_dynamic_sizes(demo, zoo):
    def function(x, w, index):
        n, single = x.shape[0], x.float()
        total = x * 2
        zoo.add_into(total, x)
        zoo.add_into(total[1], x[0])
        a, b = single + 1, single + 2
        zoo.swap(a, b)
        parts = zoo.split(x.flatten(), [n, 2 * n - 1, 1])
        return [
            torch.ops.demo.rescale(demo.rescale(x, 0.1), 1 / 3, mode="reciprocal"),
            1 / demo.rescale(x * 0, -1.0, -0.0),
            zoo.linear(x, w),
            zoo.linear(x, w, w[0]),
            zoo["ScaleGrad"](x, x, x[0], False)[0],
            zoo["ScaleGrad"](x, x, x[0], True),
            zoo.several(x)[1::3],
            zoo.join(parts[::-1]),
            zoo.histogram(index, n + 4),
            zoo.nonzero(index.float()) + 1,
            zoo.cast(single, torch.float16),
            zoo.flip(x, seed=2**60 + 1),
            zoo.heads(x[None], 3),
            zoo.channels_last(single.reshape(1, n, 1, 3)).flatten(),
            zoo.echo(single, **ECHO_EXAMPLE[0]),
            zoo.echo(single),
            (total, a, b),
        ]

    def arguments(n):
        return torch.rand(n, 3).double(), torch.rand(3, 2).double(), torch.arange(n) % 3

    demo.register("torch")
    n = Dim("n", min=2)
    model = export(function, arguments(4), dynamic_shapes=(({0: n}, None, {0: n}),))
    onnx.checker.check_model(model)
    first = next(node for node in model.graph.node if node.op_type == "Rescale")
    attrs = {a.name: onnx.helper.get_attribute_value(a) for a in first.attribute}
    assert first.domain == "demo"
    assert json.loads(attrs["opweld_attrs"]) == {"scale": 0.1, "bias": 0.0, "mode": "linear"}
    session = session_of(model, demo, zoo)
    for size in (4, 7):
        assert_same(session, function, arguments(size))


def test_lists_among_results(tmp_path):
    spec = """op Mix { input a : list<tensor>  inout b : list<tensor>  inout c : tensor?
        output z : tensor[3] }
    op Cut { input x : tensor  output ys : list<tensor[?] for n in [0, 1]>  output z : tensor }"""
    lib = opweld.load(write(tmp_path, {"mixing.op": spec}))

    @lib.mix.kernel
    def mix(a, b, c, z):
        for item in b:
            item += 1
        z[...] = sum(a)

    @lib.cut.kernel
    def cut(x, ys, z):
        ys[0](2)[...], ys[1](1)[...], z[...] = x[:2], x[2:], -x

    def function(x):
        b = [x * 2, x * 3]
        return lib.mix([x, x], b), b, lib.cut(x)

    args = (torch.arange(3.0),)
    assert_same(session_of(export(function, args), lib), function, args)


def test_each_run_draws_a_seed(zoo):
    args = (torch.ones(99).double(),)
    session = session_of(export(zoo.flip, args), zoo)
    assert len({run(session, args)[0].tobytes() for _ in range(40)}) > 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda zoo, x: (zoo.note(x), x + 1)[1], "zoo.Note: ONNX has no effects"),
        (
            lambda zoo, x: zoo.copy(torch.complex(x, x)).real,
            "zoo.Copy: ONNX Runtime has no complex tensors",
        ),
    ],
)
def test_what_onnx_cannot_hold(zoo, function, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export(lambda x: function(zoo, x), (torch.ones(2),))
