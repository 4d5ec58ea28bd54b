"""vmap and autocast."""

from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

import opweld


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


@contextmanager
def kernel_calls():
    calls = []

    def watch(call):
        calls.append(
            (
                call.op,
                {name: str(x.dtype) for name, x in call.inputs.items() if hasattr(x, "dtype")},
            )
        )
        call.run()

    with opweld.fallback(watch):
        yield calls


def loop(function, args, in_dims):
    size = next(x.shape[d] for x, d in zip(args, in_dims, strict=True) if d is not None)
    samples = (
        function(*(x if d is None else x.select(d, i) for x, d in zip(args, in_dims, strict=True)))
        for i in range(size)
    )
    return tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *samples)


@pytest.mark.parametrize(
    ("function", "shapes", "in_dims", "calls"),
    [
        (lambda z, a, b: z.multiply(a, b), [(4, 3), (3, 4)], (0, 1), 1),
        (lambda z, a, b: z.multiply(a, b), [(4, 3), (3,)], (0, None), 1),
        (lambda z, x: z.exp(x), [(4,)], (0,), 1),
        (lambda z, x: opweld.ops.hadamard(x), [(2, 8, 4)], (2,), 1),
        (lambda z, x: z.cum_sum(x, 0), [(2, 4, 3)], (1,), 1),
        (lambda z, x: z.cum_sum(x, -2), [(2, 3, 4)], (-1,), 1),
        (lambda z, x, w: z.scale(x, w), [(4, 3), (3,)], (0, None), 1),
        (lambda z, x, w: z.scale(x, w), [(2, 3), (4, 3)], (None, 0), 4),
        (lambda z, x, w: z.linear(x, w), [(2, 4, 3), (3, 5)], (1, None), 1),
        (lambda z, x, w, b: z.linear(x, w, b), [(4, 2, 3), (3, 5), (5, 4)], (0, None, 1), 4),
        (lambda z, x, w: z["ScaleGrad"](x, x, w, True), [(4, 2, 3), (3,)], (0, None), 4),
        (lambda z, x, w: z["ScaleGrad"](x, x, w, False)[0], [(4, 2, 3), (3,)], (0, None), 4),
        (lambda z, a, b: z.join([a, b]), [(2,), (3, 4)], (None, 1), 4),
        (lambda z, x: z.split(x, [1, 2]), [(4, 3)], (0,), 4),
        (lambda z, x: z.total(x), [(4, 3)], (0,), 4),
        (lambda z, x: z.heads(x, 2), [(4, 1, 3, 4)], (0,), 0),
    ],
)
def test_vmap_equals_a_loop(zoo, function, shapes, in_dims, calls):
    args = [randn(*shape) for shape in shapes]
    with kernel_calls() as seen:
        found = torch.vmap(lambda *a: function(zoo, *a), in_dims)(*args)
    assert len(seen) == calls
    assert_close(found, loop(lambda *a: function(zoo, *a), args, in_dims))


def test_nested_vmap_is_one_call(zoo):
    a, b = randn(2, 5), randn(3, 5)
    with kernel_calls() as seen:
        found = torch.vmap(torch.vmap(zoo.multiply, (None, 0)), (0, None))(a, b)
    assert len(seen) == 1
    assert_close(found, a[:, None] * b)


def test_per_sample_gradients(zoo):
    x, weight = randn(4, 3), randn(3)
    grad = torch.func.grad(lambda w, x: zoo.scale(x, w).sum())
    assert_close(torch.vmap(grad, (None, 0))(weight, x), x)


def test_vmap_at_its_edges(zoo):
    assert torch.vmap(zoo.total)(randn(0, 3)).shape == (0,)
    with pytest.raises(opweld.ValidationError, match=r"x.rank=1, axis=-2"):
        torch.vmap(lambda x: zoo.cum_sum(x, -2))(randn(4, 3))
    with pytest.raises(opweld.DispatchError, match="vmap cannot stack"):
        torch.vmap(zoo.nonzero)(torch.ones(2, 2))


def test_vmap_of_a_write(zoo):
    total, x = torch.zeros(2, 3), torch.arange(3.0)
    torch.vmap(lambda t: (zoo.add_into(t, x), t)[1])(total)
    assert total.tolist() == [[0, 1, 2]] * 2
    with pytest.raises(opweld.DispatchError, match="vmap must map it"):
        torch.vmap(lambda row: (zoo.add_into(x, row), row)[1])(total)


def test_vmap_randomness(zoo):
    x = torch.ones(2, 64, dtype=torch.float64)
    assert torch.equal(*torch.vmap(zoo.flip, randomness="same")(x))
    assert not torch.equal(*torch.vmap(zoo.flip, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(zoo.flip)(x)


BF16, F32, F64 = torch.bfloat16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("op", "given", "expected"),
    [
        ("linear", (F32, F32), BF16),
        ("linear", (BF16, F32), BF16),
        ("linear", (F64, F64), F64),
        ("exp", (BF16,), F32),
        ("exp", (F64,), F64),
        ("multiply", (BF16, F32), F32),
        ("multiply", (BF16, BF16), BF16),
        ("copy", (F32,), F32),
        ("copy", (torch.int32,), torch.int32),
    ],
)
def test_autocast_policies(zoo, op, given, expected):
    zoo.register("torch")
    args = [torch.ones(2, 2, dtype=dtype) for dtype in given]
    with torch.autocast("cpu", BF16):
        assert getattr(zoo, op)(*args).dtype == getattr(torch.ops.zoo, op)(*args).dtype == expected


def test_autocast_keeps_to_the_declared_dtypes(zoo):
    with torch.autocast("cpu", torch.float16):
        assert zoo.linear(torch.ones(2, 2).half(), torch.ones(2, 2)).dtype == F32


def test_autocast_on_the_cuda_key(zoo):
    """With fake tensors, which need no GPU."""
    zoo.register("torch")
    before = torch.get_autocast_dtype("cuda")
    try:
        with torch._subclasses.FakeTensorMode():
            x = torch.empty(2, 2, device="cuda")
            torch.set_autocast_dtype("cuda", BF16), torch.set_autocast_enabled("cuda", True)
            assert zoo.linear(x, x).dtype == BF16
    finally:
        torch.set_autocast_dtype("cuda", before), torch.set_autocast_enabled("cuda", False)


def test_backward_runs_in_the_forwards_dtype(zoo):
    x, weight = (
        torch.ones(2, 2, dtype=BF16, requires_grad=True),
        torch.ones(2, 2, requires_grad=True),
    )
    with torch.autocast("cpu", BF16):
        zoo.linear(x, weight).sum().backward()
    assert (x.grad.dtype, weight.grad.dtype, weight.grad.tolist()) == (BF16, F32, [[2, 2], [2, 2]])

    x = torch.full((1, 1), 1.001, requires_grad=True)  # which bfloat16 would round to 1
    y = zoo.linear(x, x.detach())
    with torch.autocast("cpu", BF16):
        y.backward()
    assert x.grad == x
