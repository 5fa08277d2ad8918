"""Write a noisy copy of a directory of images, as `normaug apply` does."""

from normaug.apply.file_noise import FileNoise

__all__ = ["FileNoise"]
