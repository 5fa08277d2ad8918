"""The base class for AlbumentationsX 2.4.3 and later."""

import functools
import random
from typing import Any

from albumentations import ImageOnlyTransform
from albumentations.core.invocation import get_current_invocation
from albumentations.core.transform_params import SampledParams
from torch.utils.data import get_worker_info

from normaug.adapters.albumentations_targets import (
    SAMPLE_PROBABILITY_KEY,
    CallData,
    TargetNoiseMixin,
)
from normaug.core.dispatch import dispatch_by_type, validate_range
from normaug.kernels.interface import CallParameters
from normaug.kernels.worker_seeds import get_origin, mix_seed


class AlbumentationsTransform(TargetNoiseMixin, ImageOnlyTransform):
    def apply_in_invocation(
        self, invocation: Any, /, *args: object, force_apply: bool, **data: Any
    ) -> CallData:
        self._prepare_call()
        if args or not self._can_use_fast_path(data):
            call = functools.partial(super().apply_in_invocation, invocation, *args)
            return self._call_framework(call, force_apply, data)
        noise_parameters = self._noise_parameters
        if noise_parameters.probability < 1:
            if not self._should_apply_in_invocation(invocation, force_apply=force_apply):
                validate_range(data["image"], self._options)
                # The transform may occur twice in a pipeline, so clear the earlier record.
                if previous_state := invocation.get_transform_state(self):
                    previous_state.params = previous_state.applied_config = None
                return data
            noise_parameters = noise_parameters._replace(probability=1.0)
        image, seed = data["image"], self._generate_seed(invocation.py_random, invocation)
        if invocation.collect_applied:
            params = {"shape": image.shape, "noise_seed": seed, "p_each": 1.0}
            state = invocation.transform_state(self)
            state.params = SampledParams(params).to_dict()
            state.applied_config = self.get_transform_init_args()
        data["image"] = dispatch_by_type(
            image, self._options, CallParameters(noise_parameters, seed)
        ).values
        return data

    def sample_parameters(
        self, params: object, data: CallData, targets: object, sampling: Any
    ) -> object:
        seed = self._generate_seed(sampling.py_random, get_current_invocation())
        return SampledParams(
            params={"noise_seed": seed, "p_each": data.get(SAMPLE_PROBABILITY_KEY, 1.0)}
        )

    def get_tensor_metadata_keys(self) -> object:
        self._seed_origin = get_origin()  # only the constructor of Compose calls this hook
        return super().get_tensor_metadata_keys()

    def _should_apply_in_invocation(self, invocation: Any, *, force_apply: bool) -> bool:
        p = self._noise_parameters.probability
        if force_apply or p in (0, 1):
            return force_apply or p == 1
        bits = int(invocation.py_random.random() * 2**64) - 2**63
        return self._mix_seed(bits, invocation) + 2**63 < p * 2**64

    def _generate_seed(self, generator: random.Random, invocation: Any) -> int:
        """Return 64 random bits, signed so that a DataLoader can collate them."""
        return self._mix_seed(generator.getrandbits(64) - 2**63, invocation)

    def _mix_seed(self, seed: int, invocation: Any) -> int:
        """Decorrelate `seed` between processes, unless `invocation`'s generator was reseeded."""
        mixed_seed = mix_seed(seed, self._seed_origin)
        if mixed_seed == seed or get_worker_info():  # the framework reseeds DataLoader workers
            return seed
        # The pipeline owns the generator, and its `_rng_epoch` counts `set_random_seed` calls.
        pipeline = getattr(getattr(invocation, "random_stream_reserver", None), "__self__", None)
        return mixed_seed if getattr(pipeline, "_rng_epoch", None) == 0 else seed
