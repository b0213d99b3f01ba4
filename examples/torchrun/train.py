"""An ordinary torchrun script, which knows nothing of admitq. It resumes from its last checkpoint."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS = 60
CHECKPOINT = Path("checkpoint.pt")


def main() -> None:
    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model, first = torch.nn.Linear(4, 1), 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        first = saved["step"]
    shared = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(shared.parameters(), lr=0.05)
    torch.manual_seed(rank + 1)
    inputs = torch.randn(64, 4)
    print(f"rank {rank} of {size} starts at step {first} on GPUs [{os.environ.get('CUDA_VISIBLE_DEVICES')}]")
    for step in range(first + 1, STEPS + 1):
        loss = torch.nn.functional.mse_loss(shared(inputs), inputs.sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.1)  # a real step takes longer
        if rank == 0 and step % 10 == 0:
            torch.save({"model": model.state_dict(), "step": step}, partial := CHECKPOINT.with_suffix(".tmp"))
            partial.replace(CHECKPOINT)
            print(f"step {step} is saved, with loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
