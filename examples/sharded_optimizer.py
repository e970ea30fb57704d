"""DistributedAdamW in a plain PyTorch loop, with no DDP wrapper, Lightning or Ray. Run it again and it resumes.

torchrun --nproc-per-node=2 examples/sharded_optimizer.py checkpoints
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import raygrad

STEPS = 100


def main(folder):
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, path = dist.get_rank(), folder / "last.pt"

    torch.manual_seed(0)  # without DDP, nothing else makes the ranks' first weights equal
    model = torch.nn.Sequential(torch.nn.Linear(8, 128), torch.nn.GELU(), torch.nn.Linear(128, 1)).to(device)
    optimizer = raygrad.DistributedAdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)

    first = 0
    if path.exists():  # it may have been saved by any number of ranks, or by torch.optim.AdamW
        saved = torch.load(path, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    if rank == 0:
        total = sum(parameter.numel() for parameter in model.parameters())
        print(f"starting at step {first}, with the moments of {len(optimizer.adam_state.m)} of {total} weights here")

    for step in range(first, first + STEPS):
        torch.manual_seed(step * dist.get_world_size() + rank)
        x = torch.randn(64, 8, device=device)
        loss = torch.nn.functional.mse_loss(model(x), x.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # averages the gradients, clips, updates this rank's share and gathers the weights
        if rank == 0 and step % 25 == 0:
            print(f"step {step}: loss {loss.item():.4f}")

    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": first + STEPS}  # on every rank
    if rank == 0:
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(saved, path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
