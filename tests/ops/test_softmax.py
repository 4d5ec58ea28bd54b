"""opweld.ops.softmax and opweld.ops.rescale, on NumPy and eager PyTorch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from support import leaf

import opweld
from opweld.ops import opweld_checks, rescale, softmax

every_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
jacobian = opweld.load(opweld.ops._LIBRARY)["SoftmaxJacobian"]

# As (outer, n, inner). Every vector, quad, chunk and change of strategy is at a power of two.
SIZES = sorted({(1 << k) + d for k in range(14) for d in (-1, 0, 1)} - {0} | {10, 100, 6200})
ROWS = [(outer, n, 1) for n in SIZES for outer in (1, 6, 4000 // n + 3)] + [(3, 50257, 1)]
COLUMNS = [
    (outer, n, inner)
    for inner in (2, 3, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 255, 256, 257, 600)
    for outer, n in ((1, 1), (35, 3), (5, 31), (3, 32), (2, 131))
] + [(1, 9001, 3), (2, 1100, 130)]
# One for each strategy: short rows, long rows, and columns in strips, abreast and folded.
STRATEGIES = [(9, 10, 1), (9, 300, 1), (9, 7000, 1), (3, 40, 70), (9, 5, 3), (3, 101, 3)]


def random(shape, dtype="float32", seed=0):
    return (3 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def exact(x, axis=1):
    return opweld_checks.softmax_reference(x.astype(np.longdouble), axis)


def precisions(dtype):
    """The error of one rounding to the dtype, and the accumulator's."""
    info = ml_dtypes.finfo(dtype)
    wide = float(np.finfo(np.float64 if info.bits == 64 else np.float32).eps)
    return float(info.eps) / 2, float(info.smallest_normal), wide


@every_dtype
def test_shapes(dtype):
    rounding, least, wide = precisions(dtype)
    for shape in ROWS + COLUMNS:
        x = random(shape, dtype)
        y, want = softmax(x, 1), exact(x)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        # The difference from the largest element is rounded, and exp magnifies that.
        allowed = rounding * np.maximum(want, least) + wide * (8 - np.log(want) / 2) * want
        assert (abs(y.astype(np.float64) - want) <= allowed).all(), shape


@every_dtype
def test_the_jacobian_on_those_shapes(dtype):
    rounding, least, wide = precisions(dtype)
    for shape in ROWS + COLUMNS:
        u, y = random(shape, dtype, seed=1), softmax(random(shape, dtype), 1)
        z, u, y = (a.astype(np.longdouble) for a in (jacobian(u, y, 1), u, y))
        want = opweld_checks.softmax_jacobian_reference(u, y, 1)
        size = y * (abs(u) + abs(u * y).sum(1, keepdims=True))
        assert (abs(z - want) <= rounding * np.maximum(abs(want), least) + 8 * wide * size).all()


@every_dtype
@pytest.mark.parametrize("shape", [(512, 64, 1), (8, 50257, 1), (4096, 10, 1), (4, 1000, 64)])
def test_it_is_as_accurate_as_torch(dtype, shape):
    x = torch.from_numpy(random(shape, "float64")).to(getattr(torch, dtype))
    want = exact(x.double().numpy())
    ours, theirs = (abs(f(x, 1).double().numpy() / want - 1) for f in (softmax, torch.softmax))
    assert ours.max() <= 1.1 * theirs.max()
    assert ours.mean() <= 1.1 * theirs.mean()


@pytest.mark.parametrize(("dtype", "least"), [("float32", -110), ("float64", -760)])
def test_the_exponential_down_to_zero(dtype, least):
    d = np.linspace(least, -40, 20001).astype(dtype)  # too small to change a sum of 1
    y, want = softmax(np.stack([d, 0 * d], 1))[:, 0], np.exp(d.astype(np.longdouble))
    assert (abs(y - want) <= 1.3 * np.spacing(want.astype(dtype))).all()
    assert y[0] == 0 and 0 < y[y > 0][0] < np.finfo(dtype).smallest_normal


def test_every_axis():
    x = random((3, 4, 5, 6), "float64")
    for axis in range(-4, 4):
        np.testing.assert_allclose(softmax(x, axis), exact(x, axis), rtol=1e-14)
    assert np.array_equal(softmax(x), softmax(x, 3))
    for axis in (4, -5):
        with pytest.raises(opweld.ValidationError, match=f"x has no such axis.*axis={axis}"):
            softmax(x, axis)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", STRATEGIES)
def test_half_types_are_rounded_once(dtype, shape):
    x = random(shape, dtype)
    assert np.array_equal(softmax(x, 1), softmax(x.astype(np.float32), 1).astype(dtype))


@every_dtype
@pytest.mark.parametrize("shape", STRATEGIES)
def test_non_finite_lines_are_as_in_torch_and_keep_to_themselves(dtype, shape):
    x = random(shape, dtype)
    want, largest = softmax(x, 1), ml_dtypes.finfo(dtype).max
    lines, wanted = (np.moveaxis(a, 1, 2) for a in (x, want))
    for line, (value, last, result) in enumerate(
        [
            (-np.inf, -np.inf, np.nan),
            (0, np.inf, np.nan),
            (0, np.nan, np.nan),
            (-np.inf, np.nan, np.nan),
            (-np.inf, 0, 0),
            (-np.inf, -largest, 0),
            (-largest, largest, 0),
        ]
    ):
        at = np.unravel_index(line + 1, lines.shape[:2])
        lines[at], wanted[at] = value, result
        lines[at][-1], wanted[at][-1] = last, result + 1
    np.testing.assert_array_equal(softmax(x, 1).astype(np.float64), want.astype(np.float64))


def test_a_long_mask():
    y = softmax(np.array([-np.inf] * 4096 + [0], np.float32))
    assert y.tolist() == [0] * 4096 + [1]


@pytest.mark.parametrize("shape", [*STRATEGIES, (3, 70000, 1)])
def test_a_slab_does_not_depend_on_the_others(shape):
    x = random(shape)
    assert np.array_equal(softmax(x, 1), [softmax(slab, 0) for slab in x])
    tensor = torch.from_numpy(x)
    assert torch.equal(torch.vmap(lambda slab: softmax(slab, 0))(tensor), softmax(tensor, 1))


@pytest.mark.parametrize("shape", [(), (0,), (0, 8), (10, 0)])
@pytest.mark.parametrize("axis", [0, -1])
def test_scalars_and_empty_tensors(shape, axis):
    x = leaf(*shape)
    y = softmax(x, axis)
    y.sum().backward()
    assert torch.equal(y, torch.ones_like(x)) and torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 5), -1), ((2, 3, 2), 1)])
def test_derivatives(shape, axis):
    def function(x):
        return softmax(x, axis)

    x = leaf(*shape)
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


def test_a_third_derivative():
    def third(function):
        x = torch.arange(4.0, dtype=torch.float64, requires_grad=True)
        y = function(x, 0)
        for _ in range(3):
            (y,) = torch.autograd.grad(y[1], x, create_graph=True)
        return y

    torch.testing.assert_close(third(softmax), third(torch.softmax))


@pytest.mark.huge
def test_more_than_two_to_the_31_elements():
    y = softmax(np.zeros((2**21 + 1, 1024), np.float16))
    assert (y[-1] == 1 / 1024).all()


@every_dtype
@pytest.mark.parametrize("mode", ["linear", "reciprocal"])
def test_rescale(dtype, mode):
    wide = np.float64 if dtype == "float64" else np.float32
    for count in [*range(70), 200_001]:
        x = random(count, dtype)
        want = opweld_checks.rescale_reference(x.astype(wide), wide(0.3), wide(0.1), mode)
        assert np.array_equal(rescale(x, 0.3, 0.1, mode), want.astype(dtype))
    assert torch.autograd.gradcheck(rescale, (leaf(3), 0.3, 0.1, mode), check_forward_ad=True)


def test_bfloat16_keeps_a_nan_with_any_payload():
    for bits in (2**63 - 1, 2**64 - 1):
        nan = float(np.uint64(bits).view(np.float64))
        assert np.isnan(rescale(np.ones(53, "bfloat16"), bias=nan).astype(np.float32)).all()
