"""The base of every transform class: arguments as attributes that are validated when set."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

from normaug.adapters.shared_parameters import ParameterPublisher
from normaug.core import validation
from normaug.core.call_parameters import make_noise_parameters
from normaug.core.dispatch import preload_kernel
from normaug.core.options import NAMES, Options
from normaug.kernels.interface import CallParameters
from normaug.sampling.parameters import Norm

Value = TypeVar("Value")

_ARGUMENT_NAMES = ("sigma", "p", *NAMES)
# Omitted from pickles, and rebuilt by `__setstate__`.
_TRANSIENT_ATTRIBUTES = (
    *("_arguments", "_options", "_noise_parameters", "_default_call_parameters"),
    *("_publisher", "_is_valid"),
)


class _Argument(Generic[Value]):
    """A descriptor for a constructor argument, stored in the instance's `_arguments`."""

    def __init__(self, name: str) -> None:
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...

    @overload
    def __get__(self, instance: "NoiseAttributes", owner: type) -> Value: ...

    def __get__(self, instance: "NoiseAttributes | None", owner: type) -> Value | Self:
        if instance is None:
            return self
        instance._receive_changes()
        return instance._arguments[self.name]

    def __set__(self, instance: "NoiseAttributes", value: object) -> None:
        instance._receive_changes()
        if instance._is_valid:
            instance._apply_arguments(instance._arguments | {self.name: value}, self.name)
        else:  # other arguments may be invalid too, so the next call validates them together
            instance._arguments = instance._arguments | {self.name: value}


class NoiseAttributes:
    """A mixin that exposes `sigma`, `p` and the options as attributes, validated on assignment.

    List it before the framework's base class. Call `_init_arguments` from `__init__`, and
    `_prepare_call` before reading `_options`, `_noise_parameters` or `_default_call_parameters`.

    A pickle stores each argument under its public name, and omits the derived attributes. An option
    that is missing from a pickle gets its default.
    """

    if TYPE_CHECKING:  # the descriptors are created below; this gives type checkers their types
        sigma: _Argument[validation.Sigma]
        p: _Argument[float]
        norm: _Argument[Norm]
        clip: _Argument[validation.Clip]
        value_range: _Argument[validation.ValueRange]
        channels: _Argument[tuple[int, ...] | None]
        monochrome: _Argument[bool | float]
        sample_ndim: _Argument[int | None]
        mean: _Argument[float]
        grain: _Argument[validation.GrainSize]
        channel_axis: _Argument[int | None]
        noise_type: _Argument[validation.NoiseTypes]
        read_noise: _Argument[float]

    _shared_attributes: tuple[str, ...] = ()  # subclass attributes that propagate to workers
    _is_valid = False

    def _init_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Read `sigma`, `p` and the options from `arguments`, such as `__init__`'s `locals()`."""
        self._publisher = ParameterPublisher(arguments.get("_parent"))
        provided = {name: arguments[name] for name in _ARGUMENT_NAMES if name in arguments}
        self._arguments: dict[str, Any] = Options().as_dict() | provided
        self._apply_arguments(self._arguments)
        preload_kernel()

    def _apply_arguments(self, arguments: dict[str, Any], changed_name: str | None = None) -> None:
        """Validate and store `arguments`, and publish the one called `changed_name` to workers.

        If validation raises, the instance is unchanged.
        """
        options = Options.from_mapping(arguments)
        sigma = validation.check_sigma_or_range(arguments["sigma"], options.norm)
        arguments = {"sigma": sigma, "p": validation.check_p(arguments["p"]), **options.as_dict()}
        if changed_name:
            self._publisher.publish_change(changed_name, arguments[changed_name])
        self._arguments, self._options, self._is_valid = arguments, options, True
        self._noise_parameters = make_noise_parameters(sigma, arguments["p"])
        # No seed, so the noise comes from torch's global generator.
        self._default_call_parameters = CallParameters(self._noise_parameters)

    def _receive_changes(self) -> None:
        """In a DataLoader worker, apply the changes that the parent process has published."""
        subscriber = self._publisher.subscriber
        if subscriber is not None and (changes := subscriber.poll_changes()):
            self._apply_arguments(self._arguments | changes)
            vars(self).update(
                {name: value for name, value in changes.items() if name in self._shared_attributes}
            )

    def _prepare_call(self) -> None:
        """Apply pending changes, and validate arguments that were unpickled as invalid."""
        if self._publisher.subscriber is not None:
            self._receive_changes()
        if not self._is_valid:
            self._apply_arguments(self._arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ARGUMENT_NAMES:  # nn.Module would register a Parameter without validation
            return object.__setattr__(self, name, value)
        if name in self._shared_attributes and "_publisher" in vars(self):
            self._publisher.publish_change(name, value)
        return super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        self._receive_changes()
        state: dict[str, object] = dict(super().__getstate__())  # type: ignore[call-overload]
        for name in _TRANSIENT_ATTRIBUTES:
            state.pop(name, None)
        if subscriber := self._publisher.make_subscriber_if_spawning():
            state["_parent"] = subscriber
        return state | self._arguments

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A 0.1.0 pickle may hold an invalid value, such as a Parameter. It raises when called.
        with contextlib.suppress(TypeError, ValueError):
            self._init_arguments({**state.get("_parameters", {}), **state})
        excluded_names = ("_parent", *_ARGUMENT_NAMES)
        framework_state = {
            name: value for name, value in state.items() if name not in excluded_names
        }
        getattr(super(), "__setstate__", vars(self).update)(framework_state)


for _name in _ARGUMENT_NAMES:
    setattr(NoiseAttributes, _name, _Argument(_name))
