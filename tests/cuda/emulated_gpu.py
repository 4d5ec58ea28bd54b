"""Arrays, streams and calls on the emulated GPU. It must be this process's libcuda.so.1."""

import ctypes as c
from contextlib import contextmanager

import numpy as np

from opweld.core import abi, marshal
from opweld.core.binding import ERRORS, last_error, runtime

driver = c.CDLL("libcuda.so.1")
for name in ("allocate", "allocated", "stream", "end_capture"):
    getattr(driver, f"emulator_{name}").restype = c.c_void_p
driver.emulator_fault.restype = c.c_char_p
OPTIONS = ("shared_limit", "last_blocks", "profile", "dropped_barrier")
_allocated = []


class Fault(Exception):
    """The emulator saw a rule broken."""


def raise_fault():
    if text := driver.emulator_fault():
        raise Fault(text.decode())


@contextmanager
def options(**changes):
    values = (c.c_int * len(OPTIONS)).in_dll(driver, "emulator_options")
    before = values[:]
    for name, value in changes.items():
        values[OPTIONS.index(name)] = value
    try:
        yield
    finally:
        values[:] = before


def profile(work):
    """The worst bank conflict, the worst use of sectors, and the narrowest access."""
    figures = (c.c_double * 3).in_dll(driver, "emulator_profile")
    figures[:] = 0, 0, 16
    with options(profile=1):
        work()
    return tuple(figures)


def allocate(device, size):
    _allocated.append(driver.emulator_allocate(device, c.c_size_t(size)))
    return _allocated[-1]


def write(address, array):
    driver.emulator_copy(c.c_void_p(address), array.tobytes(), c.c_size_t(array.nbytes))


def read(address, shape, dtype):
    array = np.empty(shape, dtype)
    driver.emulator_copy(array.ctypes, c.c_void_p(address), c.c_size_t(array.nbytes))
    return array


def download(memory):
    return read(memory.address, memory.shape, memory.dtype)


class Stream:
    """`own_scratch`: whether this host has an allocator. Its blocks are of the exact size."""

    def __init__(self, device=0, own_scratch=False):
        self.device, self.own_scratch, self.scratch_sizes = device, own_scratch, []
        self.handle = c.c_void_p(driver.emulator_stream(device))

    def upload(self, array):
        """A view is uploaded with the array that it looks into, and stays a view."""
        base = array if array.base is None else array.base
        address = allocate(self.device, base.nbytes)
        write(address, base)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        address += array.ctypes.data - base.ctypes.data
        return marshal.Memory(address, array.dtype.name, array.shape, strides, (2, self.device))

    def submit(self, library, op, *args):
        """Returns the op's output, which is not computed yet."""
        args = [self.upload(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        request = marshal.make_request(library._package.ops[op], args)
        outputs = []

        def output(_, i, pointer):
            tensor = pointer.contents
            size = int(np.prod(tensor.shape[: tensor.ndim])) * (tensor.dtype >> 8 & 255) // 8
            tensor.data = allocate(tensor.device.index, size)
            outputs.append(marshal.Memory.of(tensor))
            return 0

        @c.CFUNCTYPE(c.c_void_p, c.c_void_p, c.c_size_t)
        def scratch(_, size):
            self.scratch_sizes.append(size)
            return allocate(self.device, size) if size < 2**30 else None

        request.allocate, request.stream = abi.Allocate(output), self.handle
        request.device_scratch = c.cast(scratch, c.c_void_p) if self.own_scratch else None
        function = c.c_void_p(library._package.module.function(op))
        if status := runtime().opweld_call(function, c.byref(request)):
            raise ERRORS[status](last_error())
        return outputs[0]

    def finish(self):
        driver.emulator_finish(self.handle)
        raise_fault()

    def call(self, *args):
        earlier = len(_allocated)
        output = self.submit(*args)
        self.finish()
        result = download(output)
        while len(_allocated) > earlier:
            driver.emulator_free(c.c_void_p(_allocated.pop()))
        return result

    @contextmanager
    def capture(self):
        """Gives a function that replays what was captured."""

        def replay():
            driver.emulator_replay(c.c_void_p(graph))
            raise_fault()

        driver.emulator_capture(self.handle)
        try:
            yield replay
        finally:
            graph = driver.emulator_end_capture(self.handle)
