import numpy as np
import pytest
import robustness
import torch
import torchvision
from harness import results
from harness.training import batches, data
from harness.training.attack import run_pgd_attack
from harness.training.classifiers import ClassificationTask, make_recipe
from torch import nn


def run_robustness(source, output_directory, options):
    robustness.main(["--data", str(source), "--out", str(output_directory), *options.split()])
    return results.load_results(output_directory / "results.json")


def save_stripes(path, test_seed=1):
    """Save two easily separable classes to `path`: horizontal and vertical stripes."""
    arrays = {}
    for split, seed in (("train", 0), ("test", test_seed)):
        stripes = np.random.default_rng(seed).integers(256, size=(40, 12, 1, 3)).repeat(12, 2)
        stripes[20:] = stripes[20:].swapaxes(1, 2).copy()
        arrays |= {f"x_{split}": stripes.astype(np.uint8), f"y_{split}": np.arange(40) // 20}
    np.savez(path, **arrays)
    return path


def test_attack_stays_within_radius_and_reduces_accuracy():
    train, test = data.load_labeled("digits", None, 28)
    network = nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for index in torch.randint(len(train.labels), (100, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            network(train.images[index] / 255), train.labels[index]
        ).backward()
        optimizer.step()
    clean, labels = test.images[::5] / 255, test.labels[::5]
    accuracies = []
    for radius in (0, 0.5, 3):
        images = run_pgd_attack(network, clean, labels, radius, 20)
        assert (images - clean).flatten(1).norm(dim=1).max() <= radius + 1e-5
        assert 0 <= images.min() <= images.max() <= 1
        accuracies.append(float((network(images).argmax(1) == labels).float().mean()))
    assert accuracies[0] > 0.85 > accuracies[1] > 0.05 > accuracies[2]


def test_robustness_end_to_end(image_directory, tmp_path):
    custom_condition = "alpha=0.5,eta=2,sigma=0.1,p=0.25"
    options = f"--steps 3 --size 12 --arms none chi {custom_condition} --sigma 0.1 0.2 --radii 0 1"
    runs = run_robustness(image_directory, tmp_path, options)["runs"]
    assert [(run["arm"], run["sigma"]) for run in runs] == [
        *[("none", 0), ("chi", 0.1), (custom_condition, 0.05), ("chi", 0.2)]
    ]
    corruptions = "gaussian shot impulse speckle blur jpeg contrast pixelate".split()
    for scores in (run["scores"] for run in runs):
        summary = scores["summary"]
        assert summary["PGD 1"] <= summary["PGD 0"] == summary["clean"]
        assert [len(scores[corruption]) for corruption in corruptions] == [5] * 8
    assert (tmp_path / "trade-off.png").exists()


@pytest.mark.usefixtures("no_plots")
def test_residual_network_is_scored_on_published_corruptions(tmp_path):
    source = save_stripes(tmp_path / "stripes.npz")
    with np.load(source) as arrays:
        np.save(tmp_path / "fog.npy", arrays["x_test"])
        np.save(tmp_path / "labels.npy", 1 - arrays["y_test"])
    options = f"--model residual --flip --steps 30 --arms none --radii --corrupted {tmp_path}"
    summary = run_robustness(source, tmp_path / "out", options)["runs"][0]["scores"]["summary"]
    assert summary["clean"] > 90
    assert summary["1 of CIFAR-10-C's 15"] == 100 - summary["clean"]


@pytest.mark.usefixtures("no_plots")
def test_validation_does_not_depend_on_the_test_set(tmp_path):
    options = "--validate --trivial-augment --steps 3 --arms chi --sigma 0.1 --radii"
    first, second = (
        run_robustness(
            save_stripes(tmp_path / f"{seed}.npz", seed), tmp_path / f"out{seed}", options
        )
        for seed in (1, 2)
    )
    assert first["settings"] == second["settings"]  # these include a hash of all data used
    assert first["runs"][0]["scores"] == second["runs"][0]["scores"]
    examples = data.LabeledImages(torch.arange(20), torch.arange(20) % 2)
    kept, held_out = robustness.split_validation_set(examples)
    assert sorted([*kept.images, *held_out.images]) == list(range(20))
    assert held_out.labels.bincount().tolist() == [2, 2]


@pytest.mark.usefixtures("no_plots")
def test_library_model_defaults_to_median_image_size(image_directory, tmp_path, capsys):
    run_robustness(image_directory, tmp_path, "--model test_resnet --steps 1 --arms none --radii")
    assert "images of 3×25×25" in capsys.readouterr().out


def make_task(size, channel_count=1):
    return ClassificationTask(channel_count, size, size, 7, torch.device("cpu"), bfloat16=False)


@pytest.mark.parametrize("model", ["squeezenet1_1", "timm/test_resnet", "test_vit"])
def test_library_models_accept_grayscale_at_the_task_size(model):
    assert make_recipe(model, False, make_task(32)).network(torch.rand(2, 1, 32, 32)).shape == (
        2,
        7,
    )


@pytest.mark.parametrize("model", ["squeezenet1_1", "shufflenet_v2_x0_5"])
def test_pretrained_model_keeps_weights_and_replaces_head(model, monkeypatch):
    published = torchvision.models.get_model(model).state_dict()
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published
    )
    network = make_recipe(model, True, make_task(32, 3)).network
    assert torch.equal(next(network.parameters()), next(iter(published.values())))
    assert network(torch.rand(2, 3, 32, 32)).shape == (2, 7)


@pytest.mark.parametrize(
    ("model", "pretrained", "message"),
    [
        ("resnet19", False, "unknown --model"),
        ("test_vit.no_such_weights", True, "cannot load the model"),
        ("small", True, "--pretrained needs"),
        ("residual", False, "does not accept images of 8×8"),
    ],
)
def test_unsupported_model_raises(model, pretrained, message):
    with pytest.raises(ValueError, match=message):
        make_recipe(model, pretrained, make_task(8))


def test_epoch_yields_each_image_once_with_its_label():
    indices = torch.arange(12)
    examples = data.LabeledImages(indices.byte().view(-1, 1, 1, 1).expand(-1, 1, 8, 8), indices)
    epoch_batches = [
        batches.get_epoch_batch(examples, 4, 0, step, np.random.default_rng(0)) for step in range(6)
    ]
    first, second = torch.cat([batch.labels for batch in epoch_batches]).view(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert (
        torch.cat([batch.images for batch in epoch_batches])[:, 0, 0, 0].tolist() == first + second
    )


def test_flip_and_trivial_augment_are_sampled_per_image():
    copies = torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8).expand(40, -1, -1, -1)
    flipped = batches.flip_randomly(copies, np.random.default_rng(0)).unique(dim=0)
    assert torch.equal(flipped, flipped.flip(0, 3))
    assert len(flipped) == 2
    assert len(batches.apply_trivial_augment(copies).unique(dim=0)) > 15


def test_output_directory_inside_dataset_raises(image_directory):
    with pytest.raises(ValueError, match="plots would be read as input"):
        run_robustness(image_directory, image_directory / "results", "")
