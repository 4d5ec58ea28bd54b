"""opweld.ops.hadamard, on NumPy and eager PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from support import python

import opweld
from opweld.ops import hadamard

DTYPES = ["float16", "bfloat16", "float32", "float64"]
# Every vector width, block edge and change of strategy is at a power of two.
WIDTHS = sorted({(1 << k) + d for k in range(18) for d in (-1, 0, 1)} - {0} | {12, 100, 768, 5000})


def sylvester(order):
    index = np.arange(order)
    return (-1.0) ** sum(index[:, None] >> k & index >> k & 1 for k in range(order.bit_length()))


def reference(x, scale=1.0):
    """In float64, by matrices: Sylvester's of order a * b is that of a ⊗ that of b."""
    width = x.shape[-1]
    padded = 1 << (width - 1).bit_length()
    y = np.zeros((*x.shape[:-1], padded))
    y[..., :width] = x
    done = 1
    while done < padded:
        order = min(64, padded // done)
        y = (sylvester(order) @ y.reshape(-1, order, done)).reshape(y.shape)
        done *= order
    return scale * y[..., :width]


def assert_close(y, x, scale=1.0):
    """Allows one rounding to the dtype, and the accumulator's error in each stage."""
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    want, info = reference(x, scale), ml_dtypes.finfo(x.dtype)
    accumulator = np.finfo(np.float64 if x.dtype == np.float64 else np.float32)
    size = abs(scale) * np.linalg.norm(x.astype(np.float64), axis=-1, keepdims=True)
    allowed = float(info.eps) / 2 * np.maximum(abs(want), float(info.smallest_normal))
    allowed += 2 * (x.shape[-1].bit_length() + 1) * float(accumulator.eps) * size
    assert (abs(y.astype(np.float64) - want) <= allowed).all(), x.shape


def random(shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def on_torch(x, **attrs):
    tensor = torch.from_numpy(x.astype(np.float64)).to(getattr(torch, x.dtype.name))
    y = hadamard(tensor, **attrs)
    assert y.dtype == tensor.dtype
    return y.double().numpy().astype(x.dtype)


on_both_hosts = pytest.mark.parametrize("call", [hadamard, on_torch], ids=["numpy", "torch"])
with_both_hosts = pytest.mark.parametrize("host", [np, torch], ids=["numpy", "torch"])
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@on_both_hosts
@every_dtype
def test_widths(call, dtype):
    for width in WIDTHS:
        x = random((3, width), dtype)
        assert_close(call(x, scale=0.3), x, 0.3)


@every_dtype
@pytest.mark.parametrize("width", [1, 2, 3, 8, 31, 32, 33, 256, 512])
def test_row_counts_around_blocks_and_tiles(dtype, width):
    for rows in (1, 2, 7, 8, 9, 31, 32, 33, 255, 256, 257, 2049):
        x = random((rows, width), dtype)
        assert_close(hadamard(x), x)


@on_both_hosts
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1 << 20,), "float32"),
        ((3, 1 << 19), "float64"),
        (((1 << 20) + 1,), "float16"),
        ((2, 1 << 21), "bfloat16"),
    ],
)
def test_very_wide_rows(call, shape, dtype):
    x = random(shape, dtype)
    assert_close(call(x, scale=2**-10), x, 2**-10)


def test_the_matrix_is_sylvesters():
    assert hadamard(np.eye(4)).tolist() == [
        [1, 1, 1, 1],
        [1, -1, 1, -1],
        [1, 1, -1, -1],
        [1, -1, -1, 1],
    ]
    assert np.array_equal(hadamard(np.eye(1024)), sylvester(1024))


def test_other_widths_are_padded_and_cropped():
    assert hadamard(np.array([1.0, 2.0, 3.0])).tolist() == [6, 2, 0]


def test_leading_axes_are_rows():
    x = random((2, 3, 5, 64))
    assert_close(hadamard(x), x)


def test_scaled_it_is_its_own_inverse():
    x = random((3, 4096), "float64")
    np.testing.assert_allclose(hadamard(hadamard(x, scale=1 / 64), scale=1 / 64), x, atol=1e-14)


def test_transposing_order_one_changes_nothing():
    x = random((3, 48))
    assert np.array_equal(hadamard(x, transpose=True), hadamard(x))


def test_other_orders_are_refused():
    with pytest.raises(opweld.ValidationError, match="order must be 1, 12, 20, 28 or 40"):
        hadamard(np.ones(12), order=3)


@on_both_hosts
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [8, 100, 4096, 1 << 16])
def test_half_types_are_rounded_once(call, dtype, width):
    x = random((2, width), dtype)
    once = hadamard(x.astype(np.float32), scale=0.1).astype(dtype)
    assert np.array_equal(call(x, scale=0.1), once)


def test_float16_sums_may_pass_its_largest_value():
    x = np.full(1024, 60000, np.float16)
    assert hadamard(x, scale=1 / 1024).tolist() == [60000] + [0] * 1023
    assert hadamard(x)[0] == np.inf


@every_dtype
@pytest.mark.parametrize("width", [1, 3, 4, 33, 256, 1000, 8192])
def test_non_finite_values_stay_in_their_row(dtype, width):
    x = random((301, width), dtype)
    clean = hadamard(x)
    x[1, -1], x[3, 0], x[299, 0] = np.nan, np.inf, -np.inf
    y = hadamard(x)
    assert np.isnan(y[1]).all() and (y[3] == np.inf).all() and (y[299] == -np.inf).all()
    others = np.setdiff1d(np.arange(301), [1, 3, 299])
    assert np.array_equal(y[others], clean[others])


@every_dtype
def test_opposite_infinities_give_nan(dtype):
    y = hadamard(np.array([np.inf, np.inf], dtype))
    np.testing.assert_array_equal(y.astype(np.float64), [np.inf, np.nan])


@every_dtype
@pytest.mark.parametrize("width", [8, 33, 2048])
def test_alignment_changes_nothing(dtype, width):
    x = random((40, width), dtype)
    for offset in range(1, 33):
        moved = np.empty(x.size + offset, dtype)[offset:].reshape(x.shape)
        moved[...] = x
        assert np.array_equal(hadamard(moved), hadamard(x))


def test_calls_from_several_threads():
    inputs = [random((n, 1 << k)) for n, k in [(999, 6), (65, 10), (9, 14), (3, 17)]] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(hadamard, inputs))
    assert all(np.array_equal(y, hadamard(x)) for x, y in zip(inputs, results, strict=True))


# ---- Ways in which custom ops are known to go wrong ----


@with_both_hosts
def test_strided_input(host):
    x = host.arange(8, dtype=host.float32).reshape(4, 2).T
    assert hadamard(x).tolist() == [[12, -4, -8, 0], [16, -4, -8, 0]]


@with_both_hosts
def test_storage_offset(host):
    assert hadamard(host.arange(5, dtype=host.float32)[1:]).tolist() == [10, -2, -4, 0]


@with_both_hosts
def test_misaligned_pointer(host):
    assert hadamard(host.ones(9, dtype=host.float16)[1:]).tolist() == [8, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("shape", [(0, 8), (10, 0), (0,)])
def test_empty(shape):
    assert hadamard(np.ones(shape)).shape == shape
    x = torch.ones(shape, requires_grad=True)
    y = hadamard(x)
    y.sum().backward()
    assert y.shape == x.grad.shape == shape


@with_both_hosts
def test_a_scalar_has_no_row(host):
    with pytest.raises(opweld.ValidationError):
        hadamard(host.ones(()))


@every_dtype
def test_every_width_is_written_in_full(dtype):
    for width in range(1, 600):
        x = random((2, width), dtype)
        np.full_like(x, np.nan)  # NumPy is likely to reuse this memory for the output
        assert_close(hadamard(x), x)


@with_both_hosts
def test_the_output_is_not_the_input(host):
    x = host.arange(1, 5, dtype=host.float32)
    assert (hadamard(x) + x).tolist() == [11, 0, -1, 4]
    assert x.tolist() == [1, 2, 3, 4]


@with_both_hosts
def test_scale_keeps_its_precision(host):
    assert hadamard(host.ones(1, dtype=host.float64), scale=0.1).tolist() == [0.1]


def test_expanded_gradient():
    x = torch.ones(2, 4, requires_grad=True)
    hadamard(x).sum().backward()
    assert x.grad.tolist() == [[4, 0, 0, 0]] * 2


def test_second_derivative():
    x = torch.arange(4.0, requires_grad=True)
    (first,) = torch.autograd.grad(hadamard(x).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [8, 8, 8, 8]


@pytest.mark.parametrize("width", [8, 33, 1000])
def test_backward_is_the_transpose(width):
    x, g = torch.from_numpy(random((2, 3, width), "float64"))
    y = hadamard(x.requires_grad_(), scale=0.3)
    (back,) = torch.autograd.grad(y, x, g)
    assert (y * g).sum().item() == pytest.approx((x * back).sum().item(), rel=1e-11)


def test_vmap_equals_a_loop():
    x = torch.from_numpy(random((3, 16, 5)))
    looped = torch.stack([hadamard(x[..., i]) for i in range(5)])
    assert torch.equal(torch.vmap(hadamard, in_dims=2)(x), looped)


@on_both_hosts
def test_no_race_in_the_tail(call):
    x = random((8193, 64))
    y = call(x)
    assert_close(y, x)
    assert np.array_equal(call(x), y)


def test_fork_after_threads():
    code = """
        import os, signal, numpy as np
        from opweld.ops import hadamard
        x = np.random.default_rng(0).standard_normal((256, 2048))
        y = hadamard(x)
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(0 if np.array_equal(hadamard(x), y) else 1)
        print(os.wait()[1])
    """
    assert python(code, env={"OPWELD_NUM_THREADS": 3}) == "0"


def test_loading_keeps_subnormals():
    code = """
        import sys, numpy as np
        from opweld.ops import hadamard
        smallest = sys.float_info.min
        print(hadamard(np.array([smallest]), scale=0.5)[0] == smallest / 2 > 0)
    """
    assert python(code) == "True"


@pytest.mark.huge
def test_more_than_two_to_the_31_elements():
    rows = np.broadcast_to(np.ones(1024, np.float16), (2**21 + 1, 1024))  # the core copies it
    y = opweld.ops.hadamard(rows)
    assert (y[:, 0] == 1024).all()
    assert np.count_nonzero(y[-1]) == 1
