"""The shipped benchmark: products of single-precision matrices on the first visible device."""

import array
import os
import pkgutil
import time
from ctypes import addressof, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p

from condor_hooks.agent.gpus.cuda import Cuda
from condor_hooks.common.errors import Error

_N, _TILE = 4096, 64
_SECONDS = 1.0
_PERIODS = (251, 241)  # The elements of A and B repeat with prime periods, so a wrong index gives a wrong product.


def gigaflops() -> float:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # The caller may have no home folder.
    cuda = Cuda()
    context = cuda.get(c_void_p, "cuDevicePrimaryCtxRetain", cuda.get(c_int, "cuDeviceGet", 0))
    cuda.call("cuCtxSetCurrent", c_void_p(context))
    module = cuda.get(c_void_p, "cuModuleLoadData", pkgutil.get_data("condor_hooks.agent.gpus", "matmul.ptx"))
    kernel = c_void_p(cuda.get(c_void_p, "cuModuleGetFunction", c_void_p(module), b"matmul"))
    size = c_size_t(4 * _N * _N)
    matrices = [c_uint64(cuda.get(c_uint64, "cuMemAlloc_v2", size)) for _ in "ABC"]
    for matrix, period in zip(matrices, _PERIODS):
        pattern = array.array("f", (_element(index, period) for index in range(period))).tobytes()
        cuda.call("cuMemcpyHtoD_v2", matrix, pattern * (_N * _N // period + 1), size)
    arguments = [*matrices, c_uint(_N)]
    pointers = (c_void_p * len(arguments))(*map(addressof, arguments))

    def multiply() -> float:
        began = time.perf_counter()
        cuda.call("cuLaunchKernel", kernel, _N // _TILE, _N // _TILE, 1, 16, 16, 1, 0, None, pointers, None)
        cuda.call("cuCtxSynchronize")
        return time.perf_counter() - began

    times = [multiply()]
    while sum(times) < _SECONDS or len(times) < 3:
        times.append(multiply())
    for row, column in ((0, 0), (1, _N - 2), (_N // 2 + 2, 1365), (_N - 1, _N - 1)):
        address = c_uint64(matrices[2].value + 4 * (row * _N + column))
        if cuda.get(c_float, "cuMemcpyDtoH_v2", address, c_size_t(4)) != _product(row, column):
            raise Error("the device multiplied two matrices wrongly")
    # The median, as the clock takes a while to rise.
    return round(2 * _N**3 / sorted(times)[len(times) // 2] / 1e9, 1)


def _element(index: int, period: int) -> int:
    """Small enough for every sum to be exact in single precision."""
    return index % period % 17 - 8


def _product(row: int, column: int) -> int:
    return sum(_element(k * _N + row, _PERIODS[0]) * _element(k * _N + column, _PERIODS[1]) for k in range(_N))
