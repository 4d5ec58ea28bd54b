"""Reloading, libraries with one name, Python kernels, and replacing torch's own."""

import shutil

import numpy as np
import pytest
import torch
from support import EXAMPLES, write
from torch.testing import assert_close

import opweld


def variant(folder, package, spec=("", ""), kernel=("", "")):
    """The example under another package's name, with one replacement in each file."""
    edits = {"rescale.op": spec, "rescale.cc": kernel}
    texts = {n: (EXAMPLES / "rescale" / n).read_text().replace(*edit) for n, edit in edits.items()}
    return opweld.load(
        write(folder, {n: text.replace("demo", package) for n, text in texts.items()})
    )


def test_reloading_reaches_torch_ops(tmp_path):
    x = torch.ones(1)
    variant(tmp_path, "again").register("torch")
    variant(tmp_path, "again", kernel=("+ bias", "+ bias + 10"))
    assert torch.ops.again.rescale(x).item() == 11

    variant(tmp_path, "again", spec=('mode != "reciprocal" or scale != 0', "scale < 5"))
    for tensor in (x, x.to("meta")):
        with pytest.raises(opweld.ValidationError, match=r"scale=6\.0"):
            torch.ops.again.rescale(tensor, 6.0)

    with pytest.raises(
        opweld.DispatchError,
        match=r"(?s)Restart the process.*registered: .*scale=1.0.*now: .*scale=2.0",
    ):
        variant(tmp_path, "again", spec=("= 1.0", "= 2.0"))
    assert torch.ops.again.rescale(x).item() == 1


def test_libraries_with_one_name_each_run_their_own_kernels(tmp_path):
    a = variant(tmp_path / "a", "twins")
    b = variant(tmp_path / "b", "twins", kernel=("x[i] * scale", "10 * x[i] * scale"))
    x = torch.ones(1, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):  # so, dispatched
        results = a.rescale(x), b.rescale(x)
        assert (
            [y.item() for y in results]
            == [torch.autograd.grad(y, x)[0].item() for y in results]
            == [1, 10]
        )
    assert torch.ops.twins.rescale(x).item() == 10
    a.register("torch")
    assert torch.ops.twins.rescale(x).item() == 1

    other = variant(tmp_path / "c", "twins", spec=("= 1.0", "= 2.0"))
    assert other.rescale(np.ones(1)) == 2
    with pytest.raises(opweld.DispatchError, match=rf"(?s){tmp_path}/a.*{tmp_path}/c"):
        other.rescale(x)


def test_one_library_loaded_twice(tmp_path):
    first = variant(tmp_path, "copied")
    again = opweld.load(shutil.copy(first._package.module.path, tmp_path / "copy.so"))
    for library in (first, again, opweld.load(tmp_path / "rescale.op"), first):
        library.register("torch")
        assert (
            library.rescale(torch.ones(1), 3.0).item()
            == torch.ops.copied.rescale(torch.ones(1), 3.0).item()
            == 3
        )


def test_a_python_kernel_is_a_whole_op(tmp_path, monkeypatch):
    spec = "op Cube { input x:tensor  output y:tensor  grad x = 3*x*x*d(y)  batch over all }"
    monkeypatch.setenv("CXX", "none")
    lib = opweld.load(write(tmp_path, {"prototype.op": spec}))
    monkeypatch.undo()

    @lib.cube.kernel(dtypes=[torch.float64, torch.bfloat16], arrays="torch")
    def cube(x, y):
        torch.pow(x, 3, out=y)

    x = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(cube, x)
    assert_close(torch.compile(torch.vmap(cube), fullgraph=True, backend="aot_eager")(x.T), x.T**3)
    assert (
        cube(torch.full((1,), 2, dtype=torch.bfloat16)).item() == cube(np.full(1, 2.0)).item() == 8
    )
    assert set(torch.library.opcheck(torch.ops.prototype.cube, (x,)).values()) == {"SUCCESS"}
    assert "[python] of the Python function" in cube.explain(x)


def test_an_op_as_the_kernel_of_an_aten_op(demo, zoo):
    x = torch.arange(6.0).view(2, 3).T.requires_grad_()
    with demo.rescale.install("aten::neg", lambda x: {"x": x, "scale": -10.0} if x.ndim else None):
        y = -x
        assert_close(y, x * -10, check_stride=True)
        assert (-torch.ones(1, dtype=torch.int32)).item() == (-torch.tensor(1.0)).item() == -1
        with pytest.raises(opweld.DispatchError, match=r"already runs demo\.Rescale"):
            zoo.exp.install("aten::neg")
    assert (-x).sum() == -15
    assert_close(torch.autograd.grad(y.sum(), x)[0], -torch.ones(3, 2))

    with (
        zoo.total.install("aten::exp"),
        pytest.raises(opweld.DispatchError, match=r"where aten::exp gives"),
    ):
        x.double().exp()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("neg", "torch has no op 'neg'"),
        ("aten::add", "has the overloads"),
        ("aten::neg_", "only ops that return new tensors"),
        ("aten::square", "made of other ops"),
        ("aten::leaky_relu", "nothing would receive 'negative_slope'"),
    ],
)
def test_what_cannot_be_replaced(demo, target, message):
    with pytest.raises(opweld.DispatchError, match=message):
        demo.rescale.install(target)
