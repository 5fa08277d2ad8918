"""Code shared by the training benchmarks."""
