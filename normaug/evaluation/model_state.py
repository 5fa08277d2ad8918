"""Runs a user's model in eval mode, and restores its state afterwards."""

import contextlib
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch import Tensor, nn

_STANCE_LOCK = threading.Lock()  # the compiler's stance is global, so one thread at a time sets it


@contextlib.contextmanager
def use_eval_mode(model: Callable[[Tensor], object]) -> Iterator[Callable[[Tensor], object]]:
    """Yield a function that calls `model`, and sets eval mode on each module that the call runs."""
    modules: set[nn.Module] = set()
    calling_thread, must_repeat, is_eager = None, False, False

    def track_module(module: object) -> bool:
        """Set eval mode on `module` if it is new, and return whether it was in training mode."""
        if not isinstance(module, nn.Module) or module in modules:
            return False
        modules.update(module.modules())
        return stack.enter_context(_set_eval_mode(module))

    def forward_pre_hook(module: nn.Module, _: object) -> None:
        nonlocal must_repeat
        if torch.compiler.is_compiling() or threading.get_ident() != calling_thread:
            return
        frame = None if module in modules else inspect.currentframe()
        track_module(module)
        while frame and frame.f_code is not call_model.__code__:
            # A parent called as `model.forward(x)` ran no hook, so it may have begun in training
            # mode. If so, the call must be repeated.
            must_repeat |= track_module(frame.f_locals.get("self"))
            frame = frame.f_back

    def call_model(images: Tensor) -> object:
        nonlocal calling_thread, must_repeat
        calling_thread, must_repeat = threading.get_ident(), False
        with _observe_forward_calls(forward_pre_hook) if is_eager else contextlib.nullcontext():
            outputs = model(images.clone())
        outputs, calling_thread = model(images) if must_repeat else outputs, None
        return outputs

    with contextlib.ExitStack() as stack:
        track_module(getattr(getattr(model, "func", model), "__self__", model))  # partial or method
        if isinstance(model, nn.Module) and any(map(_is_compiled, modules)):
            yield model  # a global hook would recompile it for each curve
            return
        if not isinstance(model, nn.Module) and _STANCE_LOCK.acquire(blocking=False):
            stack.callback(_STANCE_LOCK.release)
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # graphs run no hooks
            is_eager = True
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")
        with nn.modules.module.register_module_forward_pre_hook(forward_pre_hook):
            yield call_model


@contextlib.contextmanager
def _observe_forward_calls(hook: Callable[[nn.Module, object], None]) -> Iterator[None]:
    """Call `hook` on entry to each `forward` in this thread. `module.forward(x)` runs no hook."""

    def handle_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "forward":
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module):
                hook(module, None)

    if sys.getprofile() is not None:  # a profiler written in C could not be reinstalled
        yield
        return
    sys.setprofile(handle_event)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_compiled(module: nn.Module) -> bool:
    function = module._compiled_call_impl or getattr(module, "forward", None)
    return hasattr(function, "_torchdynamo_orig_callable")


@contextlib.contextmanager
def _set_eval_mode(model: nn.Module) -> Iterator[bool]:
    """Yield whether `model` was in training mode, and on exit restore its modes and buffers."""
    modes = {module: getattr(module, "training", False) for module in model.modules()}
    # Some modules, such as quantization observers, update their buffers in eval mode too.
    dense_buffers = [
        buffer
        for buffer in model.buffers()
        if buffer.layout == torch.strided and not buffer.is_meta
    ]
    saved_buffers = {
        buffer: buffer.clone() for buffer in dense_buffers if not nn.parameter.is_lazy(buffer)
    }
    try:
        with contextlib.suppress(NotImplementedError):  # torch.export fixes a module's mode
            model.eval()
        yield modes[model]
    finally:
        for module, mode in modes.items():  # parents come first, and set their children too
            with contextlib.suppress(NotImplementedError):
                module.train(mode)
        for module, mode in modes.items():  # a shared child may have been set by a later parent
            module.training = mode
        for buffer, saved in saved_buffers.items():
            if not torch.equal(buffer, saved):
                buffer.resize_as_(saved).copy_(saved)
