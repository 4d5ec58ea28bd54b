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


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    spec = """op Seed { input x : tensor  input seed : seed  output y : tensor<int64>[] }
    op Identity { input x : tensor  output y : tensor  attr plus : int = 1 }
    op Last { input x : tensor[N]  output extra : tensor[N] if N > 4  output y : tensor[N] }"""
    lib = opweld.load(write(tmp_path_factory.mktemp("odd"), {"odd.op": spec}))
    lib.seed.kernel(lambda x, seed, y: np.copyto(y, seed))
    lib.identity.kernel(lambda x, y, plus: np.copyto(y, x + plus))
    lib.last.kernel(lambda x, extra, y: np.copyto(y, x))
    return lib


def test_each_call_of_each_run_draws_all_bits_of_a_seed(odd):
    args = (torch.ones(1),)
    session = session_of(export(lambda x: (odd.seed(x), odd.seed(x)), args), odd)
    seeds = np.array([run(session, args) for _ in range(40)]).ravel()
    assert len(set(seeds)) == 80
    assert (np.bitwise_or.reduce(seeds), np.bitwise_and.reduce(seeds)) == (2**63 - 1, 0)


def test_what_onnx_runtime_or_a_dropped_guard_would_change(odd):
    def function(x):
        return odd.last(odd.identity(x))[1]

    args = (torch.ones(3),)
    session = session_of(export(function, args, dynamic_shapes=(({0: Dim.AUTO},),)), odd)
    assert_same(session, function, (torch.ones(4),))
    with pytest.raises(
        Exception, match=r"odd.Last: the node was made for calls in which extra has 0"
    ):
        run(session, (torch.ones(5),))


def test_an_attribute_from_a_dynamic_size(odd, zoo):
    args, auto = (torch.ones(1, 4, 2),), {"dynamic_shapes": (({1: Dim.AUTO},),)}
    for function, message in (
        (lambda x: odd.identity(x, x.shape[1] // 2), "odd.Identity: plus"),
        (lambda x: zoo.heads(x, x.shape[1] // 2), "zoo.Heads: count"),
    ):
        with pytest.raises(torch.onnx.OnnxExporterError, match=f"{message} is computed from a"):
            export(function, args, **auto)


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
