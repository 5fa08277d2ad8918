"""The sampler of the norm, written once for Numba, Triton and torch.

A generalized gamma variable is `beta * Gamma(alpha) ** (1 / eta)`. At image sizes alpha is about
1e-6 and that Gamma draw underflows, so we sample in logarithms, through the identity
`Gamma(alpha) = Gamma(alpha + 1) * Uniform ** (1 / alpha)`.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton would read annotations as its own types, so the functions that it compiles have none.

import numpy as xp  # `bind_backend` replaces it with torch or Triton


def compute_log_norm(log_gamma, log_uniform, alpha, power):
    """Return log(r / beta), from `log_gamma` of a Gamma(alpha + 1) draw and `log_uniform`."""
    return power * (log_gamma + log_uniform / alpha)


def propose_gamma(concentration, normal, uniform):
    """Run one trial of Marsaglia and Tsang's (2000) sampler, for a `concentration` of 1 or more.

    Returns the proposal, and whether it is accepted, which has probability 0.95 or more.
    """
    d = concentration - 1 / 3
    root = 1 + normal / (3 * xp.sqrt(d))
    cube = root * root * root
    bound = normal * normal / 2 + d * (1 - cube + xp.log(xp.abs(cube)))
    return d * cube, (cube > 0) & (xp.log(uniform) < bound)
