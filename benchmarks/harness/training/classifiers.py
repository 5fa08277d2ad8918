"""The classifiers that `--model` selects, with their optimizers. Inputs are in [0, 1]."""

from typing import NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms import v2

from harness.training.muon import Muon
from harness.training.networks import ResidualClassifier, SmallClassifier

BUILTIN_MODELS = ("small", "residual")


class ClassifierRecipe(NamedTuple):
    """A network with its optimizers and training hyperparameters."""

    network: nn.Module
    optimizers: list[Optimizer]
    batch_size: int
    uses_epochs: bool = True  # False samples batches with replacement
    label_smoothing: float = 0.1
    warmup_step_count: int = 50
    decay_fraction: float = 0.7  # fraction of the steps over which the learning rate decays


class ClassificationTask(NamedTuple):
    """The input shape, class count, device and precision of a classification problem."""

    channel_count: int
    height: int
    width: int
    class_count: int
    device: torch.device
    bfloat16: bool


def make_recipe(
    model: str, pretrained: bool, task: ClassificationTask, lr: float | None = None
) -> ClassifierRecipe:
    """Build the network named `model` for `task`, loading library weights if `pretrained`.

    `lr` overrides the peak learning rate of a library model.
    """
    if model not in BUILTIN_MODELS:
        network = _move_and_validate(_LibraryModel(model, pretrained, task), model, task)
        learning_rate = lr or (1e-4 if pretrained else 1e-3)
        adam = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=0.05, fused=True)
        return ClassifierRecipe(network, [adam], batch_size=64)
    if pretrained or lr:
        option = "--pretrained" if pretrained else "--lr"
        raise ValueError(f"{option} needs a timm or torchvision --model, not {model!r}")
    if model == "small":
        network = _move_and_validate(
            SmallClassifier(task.channel_count, task.class_count), model, task
        )
        adam = torch.optim.AdamW(network.parameters(), 5e-3, weight_decay=0.05, fused=True)
        return ClassifierRecipe(
            network, [adam], batch_size=64, uses_epochs=False, label_smoothing=0
        )
    network = _move_and_validate(
        ResidualClassifier(task.channel_count, task.class_count), model, task
    )
    filters: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, parameter in network.named_parameters():
        is_filter = name.startswith("stages") and parameter.ndim == 4
        (filters if is_filter else other_parameters).append(parameter)
    dtype = torch.bfloat16 if task.bfloat16 else torch.float32
    optimizers: list[Optimizer] = [
        Muon(filters, 0.12, dtype, momentum=0.6, iteration_count=3, fixed_norm=True),
        torch.optim.SGD(other_parameters, 0.3, momentum=0.85, nesterov=True),
    ]
    return ClassifierRecipe(
        network, optimizers, batch_size=250, warmup_step_count=20, decay_fraction=1.0
    )


def _move_and_validate(network: nn.Module, model: str, task: ClassificationTask) -> nn.Module:
    """Move `network` to `task.device`, and check that it accepts the image size of `task`."""
    network.to(task.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.zeros(2, task.channel_count, task.height, task.width, device=task.device)
    try:
        with torch.no_grad():
            network.eval()(images)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{model!r} does not accept images of {task.height}×{task.width}; choose another "
            f"--model, or another --size for an image directory ({str(error).splitlines()[0]})"
        ) from error
    return network.train()


class _LibraryModel(nn.Module):
    """A torchvision or timm model with its input normalization, so noise is added before it."""

    def __init__(self, name: str, pretrained: bool, task: ClassificationTask) -> None:
        super().__init__()
        is_torchvision = name in torchvision.models.list_models(torchvision.models)
        load_model = _load_torchvision_model if is_torchvision else _load_timm_model
        try:
            self.normalize, self.model = load_model(name.removeprefix("timm/"), pretrained, task)
        except (RuntimeError, OSError, AssertionError) as error:  # e.g. a failed download
            raise ValueError(f"cannot load the model {name!r}: {error}") from error

    def forward(self, images: Tensor) -> Tensor:
        logits = self.model(self.normalize(images.expand(-1, 3, -1, -1)))
        return logits[0] if isinstance(logits, tuple) else logits  # drop the auxiliary heads


def _load_torchvision_model(
    name: str, pretrained: bool, task: ClassificationTask
) -> tuple[nn.Module, nn.Module]:
    weights = torchvision.models.get_model_weights(name)["DEFAULT"]
    if pretrained:
        model = torchvision.models.get_model(name, weights=weights)
        _replace_head(model, task.class_count)
    else:
        size_arguments = {"image_size": task.height} if name.startswith("vit_") else {}
        model = torchvision.models.get_model(name, num_classes=task.class_count, **size_arguments)
    preset = weights.transforms()
    return v2.Normalize(preset.mean, preset.std), model


def _replace_head(model: nn.Module, class_count: int) -> None:
    layers = [pair for pair in model.named_modules() if isinstance(pair[1], nn.Linear | nn.Conv2d)]
    name, head = layers[-1]
    if isinstance(head, nn.Linear):
        model.set_submodule(name, nn.Linear(head.in_features, class_count))
    else:  # SqueezeNet
        model.set_submodule(name, nn.Conv2d(head.in_channels, class_count, 1))


def _load_timm_model(
    name: str, pretrained: bool, task: ClassificationTask
) -> tuple[nn.Module, nn.Module]:
    import timm  # deferred: the import is slow and few runs need it

    if not timm.is_model(name):
        raise ValueError(
            f"unknown --model {name!r}: expected a timm or torchvision model, "
            f"or one of {', '.join(BUILTIN_MODELS)}"
        )
    config = timm.get_pretrained_cfg(name)
    size_arguments = (
        {"img_size": (task.height, task.width)} if config and config.fixed_input_size else {}
    )
    model = timm.create_model(name, pretrained, num_classes=task.class_count, **size_arguments)  # type: ignore[arg-type]
    preset = timm.data.resolve_model_data_config(model)
    return v2.Normalize(preset["mean"], preset["std"]), model
