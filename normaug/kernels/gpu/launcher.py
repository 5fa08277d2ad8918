"""Launches a Triton kernel, and bypasses Triton's dispatch when it would select the same code.

`kernel[grid](...)` inspects every nested argument on each call to find the compiled specialization,
which takes longer than the kernel. So only the first launch for each cache key goes through it.
Later ones call the compiled kernel's C launcher, as the code that `torch.compile` generates does.
"""

from typing import Any

import triton
from triton.runtime import driver

from normaug.kernels.gpu.arguments import Buffers, RandomParameters

_POINTER_ALIGNMENT = 16  # in bytes; Triton specializes on it
_BUFFER_COUNT = len(Buffers._fields)
_TENSOR_INDICES = tuple(
    index
    for index, name in enumerate(Buffers._fields + RandomParameters._fields)
    if name != "strength"
)


class LaunchError(RuntimeError):
    """Triton failed to compile or launch a kernel."""


class CallArguments:
    """The kernel arguments that change between calls, and their cache key.

    The key has all that Triton specializes on: the device, which tensors are None, and which are
    aligned. Dtypes and integers are constant for a `KernelLauncher`, and floats don't specialize.
    """

    __slots__ = ("addresses", "buffers", "device_index", "key", "random_parameters")

    def __init__(self, buffers: Buffers, random_parameters: RandomParameters) -> None:
        self.buffers, self.random_parameters = buffers, random_parameters
        self.device_index = buffers.source.get_device()
        # The C launcher queries the driver for each tensor, so it gets addresses instead.
        fields: list[Any] = [*buffers, *random_parameters]
        key: tuple[int, ...] = (self.device_index,)
        for index in _TENSOR_INDICES:
            if fields[index] is not None:
                fields[index] = address = fields[index].data_ptr()
                key += index, address % _POINTER_ALIGNMENT == 0
        self.key = key
        self.addresses = fields[:_BUFFER_COUNT], fields[_BUFFER_COUNT:]


class KernelLauncher:
    """One kernel with its grid, and its arguments that are constant for a plan."""

    def __init__(
        self,
        kernel: triton.JITFunction,
        program_count: int,
        compiler_options: dict[str, int],
        **constants: object,
    ) -> None:
        """`constants` are the arguments after `buffers` and `random_parameters`, in order."""
        self._kernel, self._program_count = kernel, program_count
        self._compiler_options, self._constants = compiler_options, constants
        self._constant_values = _convert_to_builtin_tuples(tuple(constants.values()))
        self._compiled_kernels: dict[tuple[int, ...], Any] = {}

    def launch_kernel(self, arguments: CallArguments) -> None:
        """Launch on the current stream, or raise `LaunchError`. The device must be current."""
        try:
            compiled = self._compiled_kernels.get(arguments.key)
            if compiled is None:  # always, in Triton's interpreter
                self._compiled_kernels[arguments.key] = self.dispatch_kernel(arguments)
                return
            compiled.run(
                self._program_count,
                1,
                1,
                driver.active.get_current_stream(arguments.device_index),
                compiled.function,
                compiled.packed_metadata,
                None,  # these three are for the launch hooks of Triton's own profiler
                None,
                None,
                *arguments.addresses,
                *self._constant_values,
            )
        except Exception as error:  # Triton's compiler and driver errors have no common base class
            raise LaunchError(f"{type(error).__name__}: {error}") from error

    def dispatch_kernel(self, arguments: CallArguments) -> Any:
        """Launch through Triton's dispatch, and return the `CompiledKernel` that it selected."""
        return self._kernel[self._program_count, 1, 1](
            buffers=arguments.buffers,
            random_parameters=arguments.random_parameters,
            **self._constants,
            **self._compiler_options,
            # Automatic FMA fusion could round differently in each specialization for one seed.
            enable_fp_fusion=False,
        )


def _convert_to_builtin_tuples(value: Any) -> Any:
    """Replace the named tuples in `value` with builtin ones, which the launcher unpacks faster."""
    return tuple(map(_convert_to_builtin_tuples, value)) if isinstance(value, tuple) else value
