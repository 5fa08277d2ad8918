"""A resumable training loop that saves a checkpoint every `CHECKPOINT_SECONDS`."""

import io
import re
import time
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from normaug.image_files.writing import write_atomically

CHECKPOINT_SECONDS = 30.0

# A step receives its index and a generator seeded only by that index and the run's seed. All
# conditions therefore see the same batches, and a resumed run equals an uninterrupted one.
StepFunction = Callable[[int, np.random.Generator], float]
LossFunction = Callable[[int, np.random.Generator], Tensor]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Load the checkpoint at `path`. Raise ValueError if it is corrupt or has another format."""
    content = path.read_bytes()
    try:
        # torch.load does not verify the archive's checksums, and would return corrupt weights.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            raise zipfile.BadZipFile
        saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        if "log" not in saved:
            raise KeyError("log")
    except Exception as error:  # the exception type depends on which bytes are corrupt
        raise ValueError(
            f"{str(path)!r} is corrupt or is not a checkpoint; move it to restart training"
        ) from error
    return saved


class TrainingLoop:
    """A resumable run. Restores the modules and optimizers in `state` from `checkpoint`."""

    def __init__(self, state: Mapping[str, nn.Module | Optimizer], checkpoint: Path) -> None:
        self.state = state
        self.checkpoint = checkpoint
        self.step_outputs: list[float] = []  # the return value of each step
        self.seconds = 0.0
        self.cpu_seconds = 0.0
        if checkpoint.exists():
            self._restore_checkpoint()

    def run_steps(self, step: StepFunction, step_count: int, seed: int) -> None:
        """Call `step` until `step_count` steps are complete, seeding each from `seed`."""
        completed_count = len(self.step_outputs)
        label = re.sub(r"(\.\d{4})\d+", r"\1", self.checkpoint.stem)
        progress_bar = tqdm(
            range(completed_count, step_count),
            label,
            step_count,
            False,
            initial=completed_count,
            disable=completed_count == step_count,
        )
        start_time, cpu_start_time = time.perf_counter(), time.process_time()
        for index in progress_bar:
            rng = np.random.default_rng([seed, index])
            torch.manual_seed(int(rng.spawn(1)[0].integers(2**32)))  # e.g. for dropout
            self.step_outputs.append(step(index, rng))
            if time.perf_counter() - start_time > CHECKPOINT_SECONDS or index == step_count - 1:
                self.seconds += time.perf_counter() - start_time
                self.cpu_seconds += time.process_time() - cpu_start_time
                start_time, cpu_start_time = time.perf_counter(), time.process_time()
                self._save_checkpoint()

    def get_elapsed_times(self) -> dict[str, float]:
        """Return the wall-clock and CPU seconds of all steps, including those before a resume."""
        return {"seconds": round(self.seconds, 1), "cpu_seconds": round(self.cpu_seconds, 1)}

    def _save_checkpoint(self) -> None:
        saved = {name: component.state_dict() for name, component in self.state.items()}
        log = {
            "values": self.step_outputs,
            "seconds": self.seconds,
            "cpu_seconds": self.cpu_seconds,
        }
        content = io.BytesIO()
        torch.save(saved | {"log": log}, content)
        write_atomically(self.checkpoint, content.getvalue())

    def _restore_checkpoint(self) -> None:
        saved = read_checkpoint(self.checkpoint)
        try:
            for name, component in self.state.items():
                component.load_state_dict(saved[name])
        except (KeyError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{str(self.checkpoint)!r} does not match the network; move it to restart training"
            ) from error
        log = saved["log"]
        self.step_outputs = log["values"]
        self.seconds, self.cpu_seconds = log["seconds"], log["cpu_seconds"]


def train_network(
    network: nn.Module,
    optimizers: Sequence[Optimizer],
    compute_loss: LossFunction,
    step_count: int,
    seed: int,
    checkpoint: Path,
    *,
    warmup_step_count: int = 50,
    decay_fraction: float = 0.7,
) -> dict[str, float]:
    """Minimize `compute_loss` for `step_count` steps, and return the elapsed times.

    The learning rate rises over `warmup_step_count` steps, and decays linearly to 0 over the last
    `decay_fraction` of the steps. Training resumes from `checkpoint` if it exists.
    """
    by_name = {type(optimizer).__name__: optimizer for optimizer in optimizers}
    training = TrainingLoop({"network": network, **by_name}, checkpoint)

    def get_lr_factor(index: int) -> float:
        return min(1, (index + 1) / warmup_step_count, (1 - index / step_count) / decay_fraction)

    schedulers = []
    for optimizer in optimizers:
        optimizer.param_groups[0]["initial_lr"] = optimizer.defaults["lr"]  # needed to resume
        schedulers.append(
            LambdaLR(optimizer, get_lr_factor, last_epoch=len(training.step_outputs) - 1)
        )

    def run_step(index: int, rng: np.random.Generator) -> float:
        network.zero_grad()
        loss = compute_loss(index, rng)
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            scheduler.step()
        return loss.item()

    training.run_steps(run_step, step_count, seed)
    network.eval()
    return training.get_elapsed_times()
