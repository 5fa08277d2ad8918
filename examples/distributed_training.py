"""Add noise to batches on the training device, under DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/distributed_training.py

Uses one GPU per process if enough are available, and the CPU otherwise.
"""

import os

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from normaug import DecoupledNoise


def main() -> None:
    use_cuda = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_cuda else "cpu")
    if use_cuda:
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if use_cuda else "gloo")
    rank, world_size = distributed.get_rank(), distributed.get_world_size()

    # The noise uses torch's global generator, so seed each rank differently.
    # DistributedDataParallel broadcasts rank 0's weights, so all ranks still start from the same
    # weights.
    torch.manual_seed(1234 + rank)
    noise = DecoupledNoise(sigma=0.1)
    network = DistributedDataParallel(nn.Conv2d(3, 3, 3, padding=1).to(device))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    clean = torch.linspace(0.2, 0.8, 32, device=device).expand(16, 3, 32, 32)
    for _ in range(50):
        noisy = noise(clean)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network(noisy), clean)
        loss.backward()
        optimizer.step()

    metrics = torch.stack([(noisy - clean).norm(), network.module.weight.norm(), loss]).detach()
    gathered_metrics = [torch.empty_like(metrics) for _ in range(world_size)]
    distributed.all_gather(gathered_metrics, metrics)
    if rank == 0:
        for source_rank, values in enumerate(gathered_metrics):
            print("rank {}: noise {:.4f} weights {:.4f} loss {:.4f}".format(source_rank, *values))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
