import pytest
import torch
from support import EXAMPLES, leaf
from torch.testing import assert_close

import opweld


@pytest.fixture(scope="module")
def lib():
    library = opweld.load(EXAMPLES / "attention")
    library.register("torch")
    return library


def inputs(L=3, S=4, D=5, E=6, H=2, B=2):
    return leaf(B, H, L, D), leaf(B, H, S, D), leaf(B, H, S, E), leaf(B, H, L, S)


def reference(q, k, v, bias=None, scale=None):
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    return [scores.softmax(-1) @ v, scores.logsumexp(-1).double()]


@pytest.mark.parametrize("dim", "LSDEH")
def test_values_on_strided_inputs(lib, call, size, dim):
    q, k, v, bias = (t.detach().mT.contiguous().mT for t in inputs(**{dim: size}))
    for one in (None, bias, bias[:1, :, :1].expand_as(bias)):
        assert_close(call(lib.attention, q, k, v, one, 0.3), reference(q, k, v, one, 0.3))


@pytest.mark.parametrize("dim", "LSE")
def test_gradients_at_the_edges(lib, size, dim):
    args = inputs(**{dim: size})
    got, want = (torch.autograd.grad(f(*args)[0].sum(), args) for f in (lib.attention, reference))
    assert_close(got, want)


@pytest.mark.parametrize("bias", ["learned", "frozen", "none"])
def test_gradients_through_both_outputs(lib, bias):
    *args, last = inputs(B=1)
    args += {"learned": [last], "frozen": [last.detach()], "none": []}[bias]
    assert torch.autograd.gradcheck(lib.attention, args)


def test_masks_and_huge_scores(lib):
    q, k, v, _ = inputs(L=2, S=3, H=1, B=1)
    bias = torch.tensor([[-torch.inf] * 3, [-torch.inf, 0, 1e4]]).double()[None, None]
    y, lse = lib.attention(q, k, v, bias)
    assert_close(y[0, 0], torch.stack([0 * v[0, 0, 2], v[0, 0, 2]]))
    assert lse[0, 0, 0] == -torch.inf
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), (q, k, v)))


def test_autocast_lowers_and_gradients_keep_their_dtype(lib):
    args = [t.detach().bfloat16().float().requires_grad_() for t in inputs()]
    with torch.autocast("cpu"):
        y, lse = lib.attention(*args)
    exact = reference(*(t.double() for t in args))
    assert_close([y, lse], [exact[0].bfloat16(), exact[1].float()])
    got, want = (torch.autograd.grad(t.sum(), args) for t in (y, exact[0]))
    assert_close(got, want, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("dims", [(0, 0, 0, 0), (0, None, None, None)])
def test_vmap(lib, dims):
    args = [t if d is None else leaf(3, *t.shape) for t, d in zip(inputs(), dims, strict=True)]
    assert_close(torch.vmap(lib.attention, dims)(*args), torch.vmap(reference, dims)(*args))


@pytest.mark.parametrize(("which", "message"), [(1, "D"), (3, "bias")])
def test_sizes_must_agree(lib, call, which, message):
    args = [t.detach()[..., 1:] if i == which else t.detach() for i, t in enumerate(inputs())]
    with pytest.raises(opweld.ValidationError, match=message):
        call(lib.attention, *args)


def test_the_default_scale_needs_features(lib):
    with pytest.raises(opweld.ValidationError, match="default scale"):
        lib.attention(*inputs(D=0))


@pytest.mark.parametrize("with_bias", [False, True])
def test_opcheck(lib, with_bias):
    *args, bias = inputs()
    results = torch.library.opcheck(
        torch.ops.attend.attention, (*args, bias if with_bias else None)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile(lib, check_compiled, backend):
    calls = inputs(), inputs(7, 8, 9, 10)
    check_compiled(lambda *args: lib.attention(*args)[0], *calls, backend=backend)
