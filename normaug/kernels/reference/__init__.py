"""The reference kernel, in torch operations."""

from normaug.kernels.reference.kernel import (
    FEATURES,
    add_noise,
    derive_sample_keys,
    get_selected_channels,
    sample_normal_fields,
    supports_plan,
)

__all__ = [
    "FEATURES",
    "add_noise",
    "derive_sample_keys",
    "get_selected_channels",
    "sample_normal_fields",
    "supports_plan",
]
