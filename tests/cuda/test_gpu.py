"""On a real card: `make test-gpu`. torch must see it. JAX and CuPy are tested if they do too."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import opweld

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
cases = runpy.run_path(str(HERE / "cuda_cases.py"))
check, random = cases["check"], cases["random"]
WIDE = (4, 2**17)  # needs scratch memory


@pytest.fixture(scope="module")
def torch():
    import torch

    assert torch.cuda.is_available(), "this torch sees no GPU"
    return torch


@pytest.fixture(scope="module")
def device_ops():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWELD_CUDA", "1")
        return opweld.load(HERE / "project")


def upload(torch, x, device="cuda"):
    return torch.tensor(x.astype("f8")).to(getattr(torch, x.dtype.name)).to(device)


def download(x):
    return x.detach().cpu().double().numpy().astype(str(x.dtype).removeprefix("torch."))


@pytest.mark.parametrize("dtype", cases["DTYPES"])
def test_values(torch, dtype):
    for shape, *attrs in [*cases["HADAMARD"], ((5, 2**20), 1, False), ((8193, 64), 1, False)]:
        x = random(shape, dtype)
        y = opweld.ops.hadamard(upload(torch, x), 0.25, *attrs)
        check(download(y), "Hadamard", [x], 0.25, *attrs)
    for shape, axis in cases["SOFTMAX"]:
        x, u = random(shape, dtype, 3), random(shape, dtype)
        leaf = upload(torch, x).requires_grad_()
        y = opweld.ops.softmax(leaf, axis)
        y.backward(upload(torch, u))
        check(download(y), "Softmax", [x], axis)
        check(download(leaf.grad), "SoftmaxJacobian", [u, download(y)], axis)
    for shape in cases["RESCALE"]:
        for mode in ("linear", "reciprocal"):
            x, attrs = random(shape, dtype), (0.1, -3.0, mode)
            y = opweld.ops.rescale(upload(torch, x), *attrs)
            assert download(y).tobytes() == opweld.ops.rescale(x, *attrs).tobytes()


def test_pitfalls(torch):
    hadamard, on_gpu = opweld.ops.hadamard, {"device": "cuda"}
    strided = torch.arange(8.0, **on_gpu).reshape(4, 2).T
    assert hadamard(strided).tolist() == [[12, -4, -8, 0], [16, -4, -8, 0]]
    assert hadamard(torch.ones(9, **on_gpu).half()[1:]).tolist() == [8, 0, 0, 0, 0, 0, 0, 0]
    x = torch.ones(2, 4, requires_grad=True, **on_gpu)
    hadamard(x).sum().backward()
    assert x.grad.tolist() == [[4, 0, 0, 0]] * 2
    for n in (2, 4097, 40000):
        x, y = cases["masked_lines"](n)
        np.testing.assert_array_equal(download(opweld.ops.softmax(upload(torch, x))), y)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # signalling NaNs
def test_every_half_precision_number(torch, dtype):
    """The card has instructions of its own for these conversions."""
    x = np.arange(2**16, dtype="u2").view(dtype)
    for scale in (1.0, 1.5, 2**-9, 1 / 3):
        found = download(opweld.ops.rescale(upload(torch, x), scale))
        np.testing.assert_array_equal(found.astype("f4"), opweld.ops.rescale(x, scale).astype("f4"))


def test_more_elements_than_32_bits_count(torch):
    if torch.cuda.mem_get_info()[0] < 13 * 2**30:
        pytest.skip("needs 13 GiB")
    x = torch.ones(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
    x[-1] = 2
    assert opweld.ops.softmax(x)[-1].tolist() == [1 / 1024] * 1024
    assert opweld.ops.rescale(x, 3.0)[-1].tolist() == [6] * 1024
    assert opweld.ops.hadamard(x)[-1].tolist() == [2048] + [0] * 1023
    assert opweld.ops.hadamard(x[:, :1000])[-1, 0].item() == 2000  # copied, then padded
    del x
    torch.cuda.empty_cache()


def test_the_current_stream_and_graph_replay(torch):
    x = torch.randn(WIDE[::-1], device="cuda").T
    expected = opweld.ops.hadamard(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # work on any other stream would run too early
        assert torch.equal(opweld.ops.hadamard(x * 2), expected * 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = opweld.ops.hadamard(x)
    x *= 4
    graph.replay()
    assert torch.equal(y, expected * 4)


def test_a_device_that_is_not_current(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = random(WIDE, "f4")
    y = opweld.ops.hadamard(upload(torch, x, "cuda:1"))
    assert (y.device.index, torch.cuda.current_device()) == (1, 0)
    check(download(y), "Hadamard", [x])


def test_what_the_core_does(torch, device_ops):
    index = torch.tensor([3, 1, 3, 0], device="cuda")
    assert device_ops.mark(index, 5).tolist() == [1, 1, 0, 2, 0]
    assert device_ops.head(index).tolist() == [3, 1, 3]
    with pytest.raises(opweld.KernelError, match="CUDA error"):
        device_ops.staged(index.float(), 2.0, 16, "bad_launch")
    assert device_ops.staged(index.float(), 2.0, 16, "well").tolist() == [6, 2, 6, 0]


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX sees no GPU")
    x = random(WIDE, "f4")
    y, backward = jax.vjp(jax.jit(opweld.ops.hadamard), jax.numpy.asarray(x))
    assert y.device.platform == "gpu"
    for found in (y, *backward(jax.numpy.asarray(x))):
        check(np.asarray(found), "Hadamard", [x])


def test_cupy():
    from opweld.core.scratch import scratch_stats

    cupy = pytest.importorskip("cupy")
    x = random(WIDE, "f4")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = opweld.ops.hadamard(cupy.asarray(x)[:, ::-1])
        check(cupy.asnumpy(y, stream), "Hadamard", [x[:, ::-1]])
        stream.synchronize()
    stats = scratch_stats(f"cuda:{y.device.id}")
    assert (stats["allocations"] >= 2, stats["in_use"]) == (True, 0)
