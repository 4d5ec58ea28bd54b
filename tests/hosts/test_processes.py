"""Pickles, other processes and many threads."""

import copy
import pickle
import pickletools
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import paddle
import pytest
import torch
from support import EXAMPLES, python, run, write

import opweld

SPEC = "op Fill { type T : float32 | float64  input x : tensor<T>  output y : tensor<T> }"
KERNEL = """
    #include "filling.ops.h"
    template <class T>
    void fill(opweld::Context&, opweld::In<T>, opweld::Out<T> y, const filling::FillAttrs&) {
      y[0] = VALUE;
    }
    OPWELD_KERNEL(Fill, CPU, CONTIGUOUS, fill, TYPE);
"""


def kernel(dtype, value):
    return KERNEL.replace("TYPE", dtype).replace("VALUE", str(value))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_gives_the_same_object(demo, zoo, protocol):
    for thing in (demo, demo.rescale, zoo["ScaleGrad"], opweld.ops.hadamard):
        assert pickle.loads(pickle.dumps(thing, protocol)) is thing is copy.deepcopy(thing)


def test_a_built_in_op_pickles_without_a_path():
    texts = [arg for _, arg, _ in pickletools.genops(pickle.dumps(opweld.ops.hadamard, 0)) if arg]
    assert texts[0] == "opweld.api.loaded.opweld%2Eops:libopweld_ops%2Eso hadamard"


def test_extensions_and_edits_reach_a_fresh_process(tmp_path):
    folder = write(tmp_path / "a.b |#%2E é", {"filling.op": SPEC, "a.cc": kernel("float", 1)})
    first = opweld.load(folder)
    write(folder, {"a.cc": kernel("float", 2)})
    second = opweld.load(folder)
    x = np.ones(1, np.float32)
    assert [pickle.loads(pickle.dumps(lib.fill))(x) for lib in (first, second)] == [1, 2]
    second.extend(write(tmp_path / "more", {"b.cc": kernel("double", 3)}))
    code = """
        import pickle, sys, numpy as np
        for thing in sys.argv[1:]:
            fill = pickle.loads(bytes.fromhex(thing))
            fill = getattr(fill, "fill", fill)
            print(fill(np.ones(1, np.float32)), fill(np.ones(1)))
    """
    pickles = [pickle.dumps(thing).hex() for thing in (second.fill, second)]
    assert python(code, *pickles) == "[2.] [3.]\n[2.] [3.]"


def test_fork_spawn_and_data_loaders(demo, tmp_path):
    script = """
        import functools, multiprocessing, sys
        import numpy as np, opweld

        def in_paddle():
            import paddle
            x = paddle.ones([64, 4096])
            x.stop_gradient = False
            opweld.ops.hadamard(x).sum().backward()
            return x.grad[0, 0].item()

        if __name__ == "__main__":
            import torch
            rescale = functools.partial(opweld.load(sys.argv[1]).rescale, scale=2.0)
            x = np.ones((64, 4096), np.float32)
            expected = opweld.ops.hadamard(x)  # starts the threads
            opweld.ops.hadamard(torch.from_numpy(x))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert (pool.apply(opweld.ops.hadamard, [x]) == expected).all()
                loader = torch.utils.data.DataLoader(
                    torch.ones(2, 1 << 18), batch_size=None, collate_fn=rescale, num_workers=1,
                    multiprocessing_context=method,
                )
                print([row.min().item() for row in loader])
            in_paddle()
            with multiprocessing.get_context("fork").Pool(1) as pool:
                print(pool.apply(in_paddle))
                pool.close()
                pool.join()  # Paddle would report the pool's SIGTERM on stdout
    """
    write(tmp_path, {"main.py": script})
    done = run(sys.executable, tmp_path / "main.py", EXAMPLES / "rescale", timeout=200)
    assert done.stdout.split("\n") == ["[2.0, 2.0]", "[2.0, 2.0]", "4096.0", ""]


def test_many_threads_meet_a_new_library_at_once(tmp_path):
    spec = """
        op Times { input x : tensor  output y : tensor  attr n : int  grad x = Times(d(y), n) }
    """
    lib = opweld.load(write(tmp_path, {"threaded.op": spec}))
    lib.times.kernel(lambda x, y, n: np.copyto(y, x * n))

    def work(n):
        make = [np.asarray, torch.tensor, paddle.to_tensor, jax.numpy.asarray][n % 4]
        x = make(np.ones((16, 4096), np.float32))
        return {float(opweld.ops.hadamard(lib.times(x, n))[3, 0]) for _ in range(10)}

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(work, range(24))) == [{4096.0 * n} for n in range(24)]
