import pytest
import torch
from support import EXAMPLES, leaf
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "rms_norm")
    library.register("torch")
    return library


def reference(x, weight, epsilon=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight


def test_values_on_strided_inputs(lib, call, size):
    x, weight = torch.randn(size, 3).T, torch.randn(2 * size)[::2]
    assert_close(call(lib.rms_norm, x, weight, epsilon=0.1), reference(x, weight, 0.1))
    x, weight = torch.randn(2, size, 5), torch.randn(5)
    assert_close(call(lib.rms_norm, x, weight), reference(x, weight))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("mixed", [False, True])
def test_every_pair_of_dtypes(lib, dtype, mixed):
    x, dy = torch.randn(2, 130, 33, dtype=dtype)
    inputs = x.requires_grad_(), torch.randn(33, dtype=None if mixed else dtype).requires_grad_()
    y, exact = lib.rms_norm(*inputs), reference(*(t.double() for t in inputs))
    assert_close(y, exact.to(dtype))
    assert_close(
        torch.autograd.grad(y, inputs, dy), torch.autograd.grad(exact, inputs, dy.double())
    )


@pytest.mark.parametrize("shape", [(2, 3, 4), (4,), (0, 4), (3, 0)])
def test_gradients(lib, shape):
    assert torch.autograd.gradcheck(lib.rms_norm, (leaf(*shape), leaf(shape[-1]), 0.1))


def test_a_frozen_weight_gets_no_gradient_computed(lib):
    x, weight, skipped = leaf(3, 4), leaf(4).detach(), []

    def watch(call):
        skipped.append(call.attrs["with_weight"] is False and call.outputs["dweight"] is None)
        call.run()

    y = lib.rms_norm(x, weight)
    with opweld.fallback(watch):
        y.sum().backward()
    assert skipped == [True]
    assert_close(x.grad, torch.autograd.grad(reference(x, weight).sum(), x)[0])


def test_the_thread_count_changes_no_bit_of_the_sum(lib, on_threads):
    x, weight = torch.randn(8193, 64), torch.randn(64, requires_grad=True)
    first, *rest = on_threads(lambda: torch.autograd.grad(lib.rms_norm(x, weight).sum(), weight))
    assert_close(rest, [first, first], rtol=0, atol=0)


def test_vmap(lib):
    x, weight = leaf(3, 2, 4), leaf(4)
    assert_close(
        torch.vmap(lib.rms_norm, (1, None))(x, weight), reference(x, weight).swapaxes(0, 1)
    )

    def per_sample(norm):
        return torch.vmap(torch.func.grad(lambda w, x: norm(x, w).sum()), (None, 0))(weight, x)

    assert_close(per_sample(lib.rms_norm), per_sample(reference))


@pytest.mark.parametrize(
    ("weight", "epsilon", "message"),
    [
        (torch.ones(3), 1e-6, "N"),
        (torch.ones(4), 0.0, "epsilon"),
        (torch.ones(4).half(), 1e-6, "x's dtype or float32"),
    ],
)
def test_refusals(lib, call, weight, epsilon, message):
    with pytest.raises(opweld.ValidationError, match=message):
        call(lib.rms_norm, torch.ones(2, 4), weight, epsilon)


def test_opcheck(lib):
    results = torch.library.opcheck(torch.ops.normalize.rms_norm, (leaf(3, 4), leaf(4)))
    assert set(results.values()) == {"SUCCESS"}


def test_compile(lib, check_compiled):
    check_compiled(lambda x, w: lib.rms_norm(x, w), (leaf(3, 4), leaf(4)), (leaf(5, 7), leaf(7)))
