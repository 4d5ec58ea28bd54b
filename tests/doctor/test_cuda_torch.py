"""No alarm beside a CUDA build of torch, laid out in small as its wheels are."""

import sys

import pytest
from support import write

HELPER = "int helper(void) { return 1; }"
CALLS = "int helper(void); int work(void) { return helper(); }"
REGISTERS = """
    void aoti_torch_library_init_def(void);
    const char* schema = "old::relic(Tensor x) -> Tensor";
    int start(void) { aoti_torch_library_init_def(); return 0; }
"""


def install(bench, site, name, files):
    record = "".join(f"{file},,\n" for file in files)
    metadata = f"Name: {name}\nVersion: 9.0\n"
    write(bench.folder / site / f"{name}-9.0.dist-info", {"RECORD": record, "METADATA": metadata})


@pytest.fixture
def torch(bench, monkeypatch):
    """The runtime is in another folder of sys.path, where no run path leads."""
    cudart = bench.dependency("other/nvidia/cuda_runtime/lib/libcudart.so.99", HELPER)
    install(bench, "other", "nvidia_cuda_runtime", ["nvidia/cuda_runtime/lib/libcudart.so.99"])
    version = "__version__ = '9.0+cu990'\ncuda = '99.0'\n"
    folder = write(bench.folder / "site/torch", {"__init__.py": "", "version.py": version})
    c10 = bench.dependency("site/torch/lib/libc10.so", "")
    bench.build("site/torch/lib/libtorch_global_deps.so", CALLS, cudart, c10, "-Wl,-rpath,$ORIGIN")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    for site in ("other", "site"):
        monkeypatch.syspath_prepend(bench.folder / site)
    return folder


def test_nvidias_wheels_are_found_anywhere_on_the_path(bench, torch):
    assert "libcudart.so.99: cannot open" in bench.dlopen(torch / "lib/libtorch_global_deps.so")
    assert "torch: 9.0+cu990, CUDA 99.0" in bench.told(problems="")
    c10 = torch / "lib/libc10.so"  # the runtime then lies in the global scope, for all to use
    bench.told(bench.build("libunlinked.so", CALLS, c10), problems="")
    (bench.folder / "other/nvidia/cuda_runtime/lib/libcudart.so.99").unlink()
    bench.told(problems="cuda-version")


def test_a_library_that_torch_opens_on_demand_may_lack_its_own(bench, torch):
    gone = bench.dependency("gone/libibverbs.so.99", HELPER)
    library = bench.build("site/torch/lib/libtorch_nvshmem.so", CALLS, gone)
    assert "libibverbs.so.99: cannot open" in bench.dlopen(library)
    assert "note[library-not-found]" in bench.told("torch", problems="")
    bench.told(library, problems="library-not-found")


def test_a_shadowed_torch_is_no_extension_and_no_cure(bench, torch):
    bench.build("other/torch/lib/libtorch_cpu.so", REGISTERS)
    install(bench, "other", "torch", ["torch/lib/libtorch_cpu.so", "torch/lib/libc10.so"])
    assert "other/torch" not in bench.told(problems="")

    source = "int relic(void) { return 1; }"
    c10 = bench.dependency("other/torch/lib/libc10.so", source)
    library = bench.build("libmine.so", "int relic(void); int f(void) { return relic(); }", c10)
    assert "other/torch" not in bench.told(library, problems="undefined-symbol")
