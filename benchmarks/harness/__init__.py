"""Data loading, training and reporting code shared by the benchmark scripts."""
