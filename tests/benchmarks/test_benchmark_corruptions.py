import numpy as np
import pytest
import skimage
import torch
from harness.training import evaluation
from harness.training.corruptions import DISTORTIONS, NOISES, add_test_noise, corrupt_images
from harness.training.data import LabeledImages

CAT = torch.tensor(skimage.data.chelsea()[100:164, 150:198]).permute(2, 0, 1)[None]


@pytest.mark.parametrize(
    ("corruption", "strength", "variance"),
    [("gaussian", 0.1, 0.01), ("shot", 25, 0.02), ("impulse", 0.2, 0.05), ("speckle", 0.4, 0.04)],
)
def test_noise_has_expected_variance(corruption, strength, variance):
    noise = add_test_noise(torch.full((500, 500), 0.5), corruption, strength) - 0.5
    assert float(noise.square().mean()) == pytest.approx(variance, rel=0.02)  # 5 standard errors
    assert abs(noise.mean()) < 0.003


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("source", NOISES)
def test_error_increases_with_severity(source, channel_count):
    clean = CAT[:, :channel_count]
    for corruption, strengths in (NOISES[source] | DISTORTIONS[source]).items():
        corrupted = [corrupt_images(clean, corruption, strength) for strength in strengths]
        assert {(image.shape, image.dtype) for image in corrupted} == {(clean.shape, torch.uint8)}
        errors = [float((image.float() - clean).square().mean()) for image in corrupted]
        assert 0 < errors[0] < errors[2] < errors[4], corruption


def test_blur_has_expected_sigma_and_is_per_channel():
    edge = torch.zeros(2, 3, 4, 21, dtype=torch.uint8)
    edge[0, 1, :, 11:] = 255
    blurred = corrupt_images(edge, "blur", 2).float()
    kernel = blurred[0, 1, 0].diff() / 255
    assert float(kernel @ (torch.arange(20) - 10.0) ** 2) == pytest.approx(4, rel=0.05)
    assert blurred.sum() == blurred[0, 1].sum()


def test_contrast_scales_around_the_channel_mean():
    image = torch.tensor([[[[0, 100]], [[200, 240]], [[50, 50]]]], dtype=torch.uint8)
    assert corrupt_images(image, "contrast", 0.5).flatten().tolist() == [25, 75, 210, 230, 50, 50]


def test_pixelation_averages_boxes():
    image = torch.tensor([[[[0, 100, 20, 40]] * 2]], dtype=torch.uint8)
    assert corrupt_images(image, "pixelate", 0.5)[0, 0].tolist() == [[50, 50, 30, 30]] * 2


def test_per_severity_subsets_partition_the_test_set():
    test = LabeledImages(torch.zeros(20, 3, 8, 8, dtype=torch.uint8), torch.arange(20))
    suite = evaluation.GeneratedCorruptions(test, per_severity=4)
    labels = torch.cat([suite.get_examples("blur", severity).labels for severity in range(5)])
    assert labels.sort().values.tolist() == list(range(20)) != labels.tolist()


def test_summary_averages_noise_types_and_all_corruptions():
    def predict_is_constant(images):
        return (images == images[..., :1, :1]).flatten(1).all(1).long()

    gray = torch.full((2, 3, 32, 32), 128, dtype=torch.uint8)  # only noise changes these
    suite = evaluation.GeneratedCorruptions(LabeledImages(gray, torch.ones(2).long()), None)
    assert suite.compute_scores(predict_is_constant)["summary"] == {"corrupted": 0, "all": 50}


def test_published_score_requires_a_complete_valid_directory(tmp_path):
    def score_directory():
        test = LabeledImages(torch.zeros(1, 3, 8, 8), torch.zeros(1))
        suite = evaluation.PublishedCorruptions(tmp_path, test, class_count=2)
        return suite.compute_scores(lambda images: images[:, 2, 0, 1].long())

    with pytest.raises(ValueError, match="has no CIFAR-10-C file"):
        score_directory()
    images = np.zeros((10, 8, 8, 3), np.uint8)
    np.save(tmp_path / "spatter.npy", images)  # an extra corruption, excluded from the score
    images[:3, 0, 1, 2] = 1
    for name in evaluation.CIFAR_10_C:
        np.save(tmp_path / f"{name}.npy", images)
    with pytest.raises(ValueError, match=r"cannot read .*labels\.npy"):
        score_directory()
    np.save(tmp_path / "labels.npy", np.full(10, 2, np.uint8))
    with pytest.raises(ValueError, match="class indices below 2"):
        score_directory()
    np.save(tmp_path / "labels.npy", np.ones(10, np.uint8))
    assert score_directory()["summary"] == {"CIFAR-10-C": 30}
    (tmp_path / "fog.npy").unlink()
    assert score_directory()["summary"] == {"14 of CIFAR-10-C's 15": 30}
    np.save(tmp_path / "fog.npy", images[:5])
    with pytest.raises(ValueError, match=r"fog\.npy' contains uint8 \(5,"):
        score_directory()
