"""Building blocks of the transform classes for torchvision, albumentations, kornia and MONAI."""
