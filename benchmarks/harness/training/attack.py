"""Projected gradient descent in the L2 norm (Madry et al. 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def run_pgd_attack(
    network: nn.Module, clean: Tensor, labels: Tensor, radius: float, step_count: int
) -> Tensor:
    """Return adversarial images in [0, 1] within L2 distance `radius` of `clean`.

    Take `step_count` gradient steps. An image stops changing once `network` predicts a class other
    than its entry in `labels`.
    """
    images = clean
    for _ in range(step_count):
        images = images.detach().requires_grad_()
        logits = network(images)
        # Maximize the log-odds of an error: the cross-entropy gradient vanishes on confident
        # predictions.
        is_label = functional.one_hot(labels, logits.shape[1]).bool()
        log_odds = logits.masked_fill(is_label, -torch.inf).logsumexp(1) - logits[is_label]
        (gradient,) = torch.autograd.grad(log_odds.sum(), images)
        # Zero the gradient where it points outside [0, 1], so clamping does not shorten the step.
        is_saturated = ((images <= 0) & (gradient < 0)) | ((images >= 1) & (gradient > 0))
        direction = functional.normalize(gradient.masked_fill(is_saturated, 0), dim=(1, 2, 3))  # type: ignore[arg-type]
        perturbation = (images.detach() + 2.5 * radius / step_count * direction).clamp(0, 1) - clean
        projected = (clean + perturbation.renorm(2, 0, radius)).clamp(0, 1)
        is_misclassified = logits.argmax(1) != labels
        images = torch.where(is_misclassified.view(-1, 1, 1, 1), images.detach(), projected)
    return images
