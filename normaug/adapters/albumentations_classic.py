"""The base class for albumentations 2.0.8 and AlbumentationsX up to 2.3.

In these versions, a seeded Compose gives an identical random stream to each of its transforms, in
every DataLoader worker and epoch. To decorrelate the noise, each seed also depends on the
transform's ID and the worker's seed.
"""

import functools
import threading
from typing import Any

import numpy as np
from albumentations import ImageOnlyTransform, __version__
from torch.utils.data import get_worker_info

from normaug.adapters.albumentations_targets import (
    SAMPLE_PROBABILITY_KEY,
    CallData,
    TargetNoiseMixin,
    has_mask,
)
from normaug.core.dispatch import dispatch_by_type, validate_range
from normaug.kernels.interface import CallParameters
from normaug.kernels.worker_seeds import get_origin, make_multiplier, mix_seed

# The fast path replaces the `__call__` of 2.0.8. That of AlbumentationsX records additional state.
_SUPPORTS_FAST_PATH = __version__ == "2.0.8"


class _TransformRegistry(threading.local):
    """Assigns IDs. A Compose passes the same `processors` to each of its transforms in turn.

    Pipelines may share transforms, so an ID is only ever extended, and within a pipeline none is a
    prefix of another. So two transforms that once had distinct IDs always will.
    """

    processors: object = None

    def assign_id(self, transform: "AlbumentationsTransform", processors: object) -> None:
        """Give `transform` an ID that is unique in the pipeline that `processors` identifies."""
        if processors is not self.processors:
            self.processors = processors
            self.transforms: list[AlbumentationsTransform] = []
        transform._id = transform._id or str(len(self.transforms) + 1)
        for other in self.transforms:
            shorter, longer = sorted((transform, other), key=lambda candidate: len(candidate._id))
            if other is not transform and f"{longer._id}/".startswith(f"{shorter._id}/"):
                if longer._id == shorter._id:
                    longer._id += "/1"
                shorter._id += f"/{int(longer._id[len(shorter._id) :].split('/')[1]) + 1}"
        self.transforms.append(transform)


_registry = _TransformRegistry()


class AlbumentationsTransform(TargetNoiseMixin, ImageOnlyTransform):
    _id = ""  # such as "2" or "1/2"; empty outside any Compose

    def __call__(self, *args: object, force_apply: bool = False, **data: Any) -> CallData:
        self._prepare_call()
        if args or not (_SUPPORTS_FAST_PATH and self._can_use_fast_path(data)):
            if any(has_mask(value) for value, _ in self._iterate_targets(data)):
                raise TypeError(
                    "the image is a masked array, whose mask albumentations discards. Pass "
                    "image.filled(np.nan) as floats: NaN gets no noise and is not in the range."
                )
            return self._call_framework(
                functools.partial(super().__call__, *args), force_apply, data
            )
        noise_parameters = self._noise_parameters
        if noise_parameters.probability < 1:
            if not self.should_apply(force_apply):
                validate_range(data["image"], self._options)
                object.__setattr__(self, "params", {})  # skips this class's slower override
                return data
            noise_parameters = noise_parameters._replace(probability=1.0)
        # albumentations also makes the image contiguous.
        image, seed = np.ascontiguousarray(data["image"]), self._generate_seed()
        params = {"shape": image.shape, "noise_seed": seed, "p_each": 1.0}
        object.__setattr__(self, "params", params)
        data["image"] = dispatch_by_type(
            image, self._options, CallParameters(noise_parameters, seed)
        ).values
        return data

    def should_apply(self, force_apply: bool = False) -> bool:
        p = self.p
        return force_apply or p == 1 or (p > 0 and self._generate_seed() + 2**63 < p * 2**64)

    def get_params_dependent_on_data(
        self, params: dict[str, object], data: CallData
    ) -> dict[str, object]:
        return {
            "noise_seed": self._generate_seed(),
            "p_each": data.get(SAMPLE_PROBABILITY_KEY, 1.0),
        }

    def set_processors(self, processors: dict[str, object]) -> None:
        super().set_processors(processors)
        _registry.assign_id(self, processors)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "py_random":  # every seeding method assigns this attribute
            self._seed_origin = get_origin()
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        if "_place" in state:  # pickled by 0.2.0
            self._id = str(self.__dict__.pop("_place"))
        elif "_id" not in state:  # pickled by 0.1.0; transforms are unpickled in pipeline order
            _registry.assign_id(self, self.processors)

    def _generate_seed(self) -> int:
        """Return a signed 64-bit seed. Outside a Compose, `sigma` substitutes for the ID."""
        worker = get_worker_info()
        multiplier = make_multiplier(worker and worker.seed, self._id or self._arguments["sigma"])
        seed = self.py_random.getrandbits(64) * multiplier % 2**64 - 2**63
        return seed if worker else mix_seed(seed, self._seed_origin)
