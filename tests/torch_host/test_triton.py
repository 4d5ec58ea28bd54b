import sys

import pytest
from support import run, write

SPEC = """
    op Axpy {
      input  x : tensor<float32>[...]
      input  y : tensor<float32>[...]
      output z : tensor<float32>[...]
      attr a : float
      grad x = a * d(z)
      grad y = d(z)
    }
"""
PROGRAM = """
    import torch, triton, triton.language as tl, opweld

    @triton.jit
    def axpy_blocks(x, y, z, a, count, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = at < count
        tl.store(z + at, a * tl.load(x + at, inside) + tl.load(y + at, inside), inside)

    @opweld.load("tritonic.op").axpy.kernel(arrays="torch")
    def axpy(x, y, z, a):
        axpy_blocks[(triton.cdiv(x.numel(), 4),)](x, y, z, a, x.numel(), BLOCK=4)

    x = torch.arange(6.0, requires_grad=True)
    z = axpy(x, torch.ones(12)[::2], 2.0)
    z.sum().backward()
    print(z.tolist(), x.grad.unique().tolist())
"""


@pytest.mark.triton
def test_a_triton_kernel_in_tritons_interpreter(tmp_path):
    write(tmp_path, {"tritonic.op": SPEC, "main.py": PROGRAM})
    done = run(sys.executable, "main.py", cwd=tmp_path, env={"TRITON_INTERPRET": 1})
    assert done.stdout == "[1.0, 3.0, 5.0, 7.0, 9.0, 11.0] [2.0]\n"
