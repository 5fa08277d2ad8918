import pytest
import torch
from harness.training import loop
from harness.training.muon import Muon
from torch import nn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_minimizes_a_quadratic(dtype):
    target, weight = torch.randn(8, 4, 3, 3), torch.zeros(8, 4, 3, 3, requires_grad=True)
    muon = Muon([weight], 0.2, dtype, momentum=0.5)
    for _ in range(50):
        muon.zero_grad()
        (weight - target).square().sum().backward()
        muon.step()
    assert (weight - target).norm() < 0.05 * target.norm()


def test_muon_orthogonalizes_the_update():
    weight = torch.zeros(3, 3, 1, 1)
    weight.grad = torch.diag(torch.tensor([100.0, 10, -3])).view_as(weight)
    Muon([weight], 1.0, torch.float32).step()
    expected = torch.diag(torch.tensor([-1.0, -1, 1])).view_as(weight)
    torch.testing.assert_close(weight, expected, atol=0.35, rtol=0)


@pytest.mark.parametrize(
    ("options", "norm"), [({}, 12), ({"weight_decay": 0.5}, 11.4), ({"fixed_norm": True}, 2)]
)
def test_muon_options_control_the_weight_norm(options, norm):
    weight = torch.full((4, 4, 3, 3), 1.0)
    weight.grad = torch.zeros_like(weight)
    Muon([weight], 0.1, torch.float32, **options).step()
    assert float(weight.norm()) == pytest.approx(norm)


def test_learning_rate_schedule_continues_after_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    learning_rates = []

    def run_training(interrupt_step):
        network = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(network.parameters(), 2.0)

        def compute_loss(step, rng):
            if step == interrupt_step:
                raise KeyboardInterrupt
            learning_rates.append(optimizer.param_groups[0]["lr"])
            return network.weight.sum()

        loop.train_network(
            network,
            [optimizer],
            compute_loss,
            8,
            0,
            tmp_path / "run.pt",
            warmup_step_count=2,
            decay_fraction=0.5,
        )

    with pytest.raises(KeyboardInterrupt):
        run_training(interrupt_step=6)
    run_training(interrupt_step=None)
    assert learning_rates == pytest.approx([1, 2, 2, 2, 2, 1.5, 1, 0.5])
