"""Read images of any bit depth as 8-bit grayscale or color, with their orientation applied."""

from normaug.image_files.reading import read_image, scale_to_bytes, to_8_bits

__all__ = ["read_image", "scale_to_bytes", "to_8_bits"]
