"""The distributions of the noise's norm: their parameters and their sampler."""
