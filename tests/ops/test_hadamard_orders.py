"""The orders 12, 20, 28 and 40, and the functions of fast_hadamard_transform."""

import inspect

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
import pytest
import torch

from opweld.ops import fast_hadamard_transform, hadamard
from opweld.ops.opweld_checks import hadamard_reference

# The second and the last row of each matrix that checkpoints were rotated with.
ROWS = {
    12: "--+-+-+-+-+- +-+--+-++---",
    20: "-+----+---+++---+-++ +--+--++------+----+",
    28: "-+-----+++-----+-+--+-+--++- ++--++-+-++-+-+----++------+",
    40: "++-++----+-+-++++--+++-++----+-+-++++--+ +-++----+-+-++++--++-+--++++-+-+----++--",
}
every_order = pytest.mark.parametrize("order", ROWS)


def integers(shape, dtype="float32"):
    """Their sums are exact, in whatever order."""
    return np.random.default_rng(0).integers(-8, 9, shape).astype(dtype)


def assert_exact(x, order, transpose):
    want = hadamard_reference(x.astype(np.float64), 0.25, order, transpose).astype(x.dtype)
    assert np.array_equal(hadamard(x, 0.25, order, transpose), want), (x.shape, transpose)


@every_order
def test_the_matrix(order):
    matrix = hadamard(np.eye(order), order=order).T
    assert np.array_equal(matrix @ matrix.T, order * np.eye(order))
    signs = ["".join("+" if entry > 0 else "-" for entry in row) for row in matrix[[1, -1]]]
    assert signs == ROWS[order].split()
    assert np.array_equal(matrix, matrix.T) == (order == 12)
    assert np.array_equal(hadamard(np.eye(order), order=order, transpose=True), matrix)
    whole = hadamard(np.eye(4 * order), order=order).T
    assert np.array_equal(whole, np.kron(matrix, hadamard(np.eye(4))))


@every_order
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_widths(order, dtype):
    for width in sorted({1, 2} | {(order << k) + d for k in range(11) for d in (-1, 0, 1)}):
        for rows in (1, 3, 5000 // width + 1):
            assert_exact(integers((rows, width), dtype), order, transpose=rows == 3)


@pytest.mark.parametrize(
    ("order", "shape", "dtype"),
    [
        (12, (3, 12 << 13), "float16"),
        (20, (1, 1 << 20), "float32"),
        (28, (3, 28 << 12), "float64"),
        (40, (1, 40 << 16), "bfloat16"),
    ],
)
def test_rows_that_threads_share(order, shape, dtype):
    assert_exact(integers(shape, dtype), order, transpose=True)


@every_order
@pytest.mark.parametrize("part", [1, 4, 32, 512])
def test_a_nan_stays_in_its_row(order, part):
    x = integers((9, order * part))
    clean = hadamard(x, order=order)
    x[4, 0] = x[6, -1] = np.nan
    clean[[4, 6]] = np.nan
    np.testing.assert_array_equal(hadamard(x, order=order), clean)


@every_order
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("extra", [0, 3])
def test_derivatives_use_the_true_transpose(order, transpose, extra):
    x, g = torch.from_numpy(integers((2, 3, 4 * order + extra), "float64"))

    def transform(x):
        return hadamard(x, 0.5, order, transpose)

    y = transform(x.requires_grad_())
    (back,) = torch.autograd.grad(y, x, g)
    assert (y * g).sum() == (x * back).sum()
    assert torch.equal(torch.func.jvp(transform, (x.detach(),), (g,))[1], transform(g))


@pytest.mark.parametrize("order", [1, *ROWS])
def test_the_functions_of_fast_hadamard_transform(order):
    function = getattr(fast_hadamard_transform, "hadamard_transform" + f"_{order}N" * (order > 1))
    parameters = inspect.signature(function).parameters.values()
    assert [(p.name, p.default) for p in parameters] == [("x", inspect._empty), ("scale", 1.0)]
    for width in (1, 5, order, 2 * order, 2 * order + 1, 4 * order, 8 * order, 9 * order):
        x = integers((2, 3, width))
        padded = np.pad(x, [(0, 0), (0, 0), (0, max(0, 4 * order - width))])
        want = hadamard_reference(padded, 0.5, order, False)[..., :width]
        assert np.array_equal(function(x, scale=0.5), want)
        tensor = torch.nn.Parameter(torch.from_numpy(x))
        y = function(tensor, 0.5)
        assert np.array_equal(y.detach(), want)
        y.backward(tensor.detach())
        assert np.array_equal(
            tensor.grad, hadamard_reference(padded, 0.5, order, True)[..., :width]
        )
