"""A mock CUDA driver, so that Triton's real dispatch and C launcher run without a GPU.

No kernel executes, so outputs are uninitialized. The patches last until the process exits.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

_LIBRARY_NAME = "libcuda.so.1"
_NO_OP_FUNCTIONS = """
    cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain
    cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString cuModuleUnload
    cuPointerGetAttributes
""".split()
_SOURCE = """
static long handle_count;
static int create_handle(long *handle) { *handle = ++handle_count; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module) { return create_handle(module); }
int cuModuleGetFunction(long *function) { return create_handle(function); }
int cuPointerGetAttribute(long *value, int name, long address) { *value = address; return 0; }

/* Triton checks two limits: shared memory per block, and threads per block (attribute 0). */
int cuDeviceGetAttribute(int *value) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *value, int name) { *value = name == 0 ? 1024 : 0; return 0; }

static void (*launch_callback)(void *, void *, void **);
void set_launch_callback(void *callback) { launch_callback = callback; }
int cuLaunchKernelEx(void *config, void *function, void **parameters) {
    if (launch_callback) launch_callback(config, function, parameters);
    return 0;
}
""" + "".join(f"int {name}() {{ return 0; }}\n" for name in _NO_OP_FUNCTIONS)


class _LaunchConfig(ctypes.Structure):
    """The leading fields of `CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


_LaunchCallback = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(_LaunchConfig), ctypes.c_uint64, ctypes.POINTER(ctypes.c_void_p)
)


class LaunchRecord(NamedTuple):
    """What `cuLaunchKernelEx` received."""

    function: int  # a handle that is unique to a compiled kernel and a device
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    parameters: tuple[bytes, ...]


class MockDriver:
    """Makes itself Triton's driver, with sm_90 devices. A device's stream is its index."""

    def __init__(self) -> None:
        self.current_device = 0
        self._parameter_sizes: dict[int, list[int]] = {}  # in bytes, by function handle
        # Triton links its launchers against the library, so the directory must outlive them.
        self._directory = tempfile.TemporaryDirectory()
        self._library = _build_library(Path(self._directory.name))
        os.environ["TRITON_LIBCUDA_PATH"] = self._directory.name
        driver = CudaDriver()
        driver.get_current_device = torch.cuda.current_device = lambda: self.current_device
        driver.get_current_stream = lambda device: device
        driver.get_device_capability = lambda device: (9, 0)
        triton.runtime.driver.set_active(driver)
        triton.knobs.runtime.kernel_load_end_hook.add(self._read_parameter_sizes)
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = self._exchange_device

    def record_launches(self, function: Callable[[], object]) -> list[LaunchRecord]:
        """Call `function`, and return the launches that reached the driver."""
        records = []

        @_LaunchCallback
        def record_launch(config_pointer: Any, handle: int, pointers: Any) -> None:
            config, sizes = config_pointer.contents, self._parameter_sizes[handle]
            parameters = tuple(ctypes.string_at(pointers[i], size) for i, size in enumerate(sizes))
            grid, block = tuple(config.grid), tuple(config.block)
            records.append(
                LaunchRecord(handle, grid, block, config.shared_bytes, config.stream, parameters)
            )

        self._library.set_launch_callback(record_launch)
        try:
            function()
        finally:
            self._library.set_launch_callback(None)
        return records

    def _exchange_device(self, device: int) -> int:
        """Make `device` current unless it is negative, and return the previous one."""
        if device < 0:
            return -1
        previous_device, self.current_device = self.current_device, device
        return previous_device

    def _read_parameter_sizes(
        self, module: int, function: int, name: str, paths: dict[str, str], kernel_hash: str
    ) -> None:
        ptx = Path(paths[f"{name}.ptx"]).read_text()
        bit_counts = re.findall(rf"\.param \.[a-z](\d+) .*\b{name}_param_\d+", ptx)
        self._parameter_sizes[function] = [int(bit_count) // 8 for bit_count in bit_counts]


def _build_library(directory: Path) -> ctypes.CDLL:
    """Compile the mock in `directory` and load it. Later loads of its soname resolve to it."""
    path = directory / _LIBRARY_NAME
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY_NAME}", "-o", path, "-xc", "-"]
    subprocess.run(list(map(str, command)), input=_SOURCE, text=True, check=True)
    library = ctypes.CDLL(str(path))
    if not hasattr(ctypes.CDLL(_LIBRARY_NAME), "set_launch_callback"):
        raise RuntimeError(f"NVIDIA's {_LIBRARY_NAME} is loaded. Use a machine without it.")
    return library
