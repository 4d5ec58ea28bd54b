import numpy as np
import pytest
import torch
from support import EXAMPLES, leaf
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "dropout")
    library.register("torch")
    return library


def reference(x, seed, p):
    def mix(bits):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        return bits ^ bits >> 31

    stream = mix(seed % 2**64)
    draws = [mix((stream + (i + 1) * 0x9E3779B97F4A7C15) % 2**64) for i in range(x.numel())]
    kept = torch.tensor([(draw >> 11) / 2**53 >= p for draw in draws], dtype=torch.bool)
    return torch.where(kept.reshape(x.shape), x / (1 - p), 0)


@pytest.mark.parametrize("p", [0.0, 0.3, 1.0])
def test_values_on_strided_inputs(lib, call, size, p):
    x = torch.randn(3, size).T
    assert_close(call(lib.dropout, x, p, seed=-7), reference(x, -7, p))


def test_elements_and_seeds_are_independent(lib):
    a, b = (lib.dropout(torch.ones(100_000), 0.3, seed=seed) == 0 for seed in (1, 2))
    rates = [dropped.float().mean().item() for dropped in (a, b, a & b, a[1:] & a[:-1])]
    assert rates == pytest.approx([0.3, 0.3, 0.09, 0.09], abs=0.005)


def test_the_hosts_generator_gives_the_seed(lib, call):
    def two_calls():
        torch.manual_seed(3), np.random.seed(3)
        return [call(lib.dropout, torch.ones(99)).tolist() for _ in range(2)]

    first, second = two_calls()
    assert first != second
    assert two_calls() == [first, second]


def test_backward_uses_the_same_mask_and_saves_only_the_seed(lib):
    x, saved = torch.ones(99, dtype=torch.bfloat16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = lib.dropout(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 2}
    assert torch.equal(x.grad, y)
    assert [t.numel() for t in saved] == [1]


def test_the_thread_count_changes_nothing(lib, on_threads):
    x = torch.randn(8193, 9)
    first, *rest = on_threads(lambda: lib.dropout(x, seed=5))
    assert_close(rest, [first, first], rtol=0, atol=0)


def test_derivatives(lib):
    def dropout(x):
        return lib.dropout(x, 0.3, seed=5)

    assert torch.autograd.gradcheck(dropout, leaf(9), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(dropout, leaf(9))


@pytest.mark.parametrize(("randomness", "masks"), [("same", 1), ("different", 3)])
def test_vmap(lib, randomness, masks):
    y = torch.vmap(lib.dropout, randomness=randomness)(torch.ones(3, 99))
    assert len(y.unique(dim=0)) == masks


@pytest.mark.parametrize("p", [-0.1, 1.1, float("nan")])
def test_refusals(lib, call, p):
    with pytest.raises(opweld.ValidationError, match="p is a probability"):
        call(lib.dropout, torch.ones(3), p)


def test_opcheck(lib):
    results = torch.library.opcheck(torch.ops.noise.dropout, (leaf(9), torch.tensor(4)))
    assert set(results.values()) == {"SUCCESS"}


def test_compile(lib, check_compiled):
    def twice(x):
        return lib.dropout(x) - lib.dropout(x)  # two calls, which must not be merged

    check_compiled(twice, [leaf(31)], [leaf(33)])
