import pytest
import torch
from support import EXAMPLES, leaf
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "concat")
    library.register("torch")
    return library


def parts(sizes, axis, make=torch.randn):
    return [make(n, 2, 3).movedim(0, axis) for n in sizes]


@pytest.mark.parametrize("axis", range(-3, 3))
def test_values_on_strided_inputs(lib, call, size, axis):
    for sizes in ([size], [2, size, 0, 1]):
        xs = parts(sizes, axis)
        assert_close(call(lib.concat, xs, axis), torch.cat(xs, axis))
        assert_close(call(lib.split, torch.cat(xs, axis), sizes, axis), xs)


def test_many_rows_of_integers(lib, call):
    xs = [torch.randint(2**62, [8193, n]) for n in (1, 31, 33)]
    assert torch.equal(call(lib.concat, xs, -1), torch.cat(xs, -1))


@pytest.mark.parametrize("axis", [0, -2])
def test_derivatives(lib, axis):
    xs = parts([2, 0, 1], axis, leaf)
    for function, args in (
        (lambda *xs: lib.concat(xs, axis), xs),
        (lambda x: tuple(lib.split(x, [2, 0, 1], axis)), [torch.cat(xs, axis)]),
    ):
        assert torch.autograd.gradcheck(function, args, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, args)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_vmap(lib, axis):
    a, b = torch.randn(2, 4, 2, 3)
    for args, dims in (((a, b), 0), ((a, b[0]), (0, None))):
        want = torch.vmap(lambda *xs: torch.cat(xs, axis), dims)(*args)
        assert_close(torch.vmap(lambda *xs: lib.concat(xs, axis), dims)(*args), want)
    sizes = [1, a[0].shape[axis] - 1]
    want = torch.vmap(lambda x: x.split(sizes, axis))(a)
    assert_close(torch.vmap(lambda x: lib.split(x, sizes, axis))(a), want)


def test_autocast_promotes(lib):
    xs = [torch.randn(2).bfloat16(), torch.randn(3)]
    with torch.autocast("cpu"):
        assert_close(lib.concat(xs), torch.cat(xs))


@pytest.mark.parametrize(
    ("other", "axis", "message"),
    [
        (torch.ones(3), 0, "ranks must be equal"),
        (torch.ones(2, 4), 0, "other sizes must be equal"),
        (torch.ones(2, 3), 2, "axis"),
        (torch.ones(2, 3), -3, "axis"),
        (torch.ones(2, 3).double(), 0, "float64"),
    ],
)
def test_refusals(lib, call, other, axis, message):
    with pytest.raises(opweld.ValidationError, match=message):
        call(lib.concat, [torch.ones(2, 3), other], axis)


@pytest.mark.parametrize("sizes", [[], [1, 1], [4, -1]])
def test_sizes_must_divide_the_axis(lib, call, sizes):
    with pytest.raises(opweld.ValidationError, match="sizes"):
        call(lib.split, torch.ones(3), sizes)


def test_opcheck(lib):
    ops = torch.ops.joining
    for op, args in ((ops.concat, ([leaf(2, 3), leaf(2, 1)], -1)), (ops.split, (leaf(3), [1, 2]))):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_compile(lib, check_compiled):
    def swap(a, b):
        first, rest = lib.split(a, [2, a.shape[1] - 2], 1)
        return lib.concat([rest, b, first], -1)

    check_compiled(swap, (leaf(3, 6), leaf(3, 4)), (leaf(5, 9), leaf(5, 7)))
