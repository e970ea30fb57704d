"""The ways in which people train, each as a module and a Trainer's options."""

from dataclasses import dataclass, field
from functools import partial

import lightning as L
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import raygrad
from tests.callbacks.toy import Net, Steps, Toy, my_rank
from tests.device import DEVICE, scaled_fp16


@dataclass
class Setup:
    module: object = Toy
    options: object = dict  # makes the Trainer's options; anew for each fit
    worlds: tuple = (1, 2)
    package: object = L
    clip: object = None  # what clipping does to a list of gradients
    tolerance: float = 1e-5
    has_own: bool = True  # with several ranks
    same_batches: bool = False
    fits: int = 1
    says: list = field(default_factory=list)


def by_norm(gradients, limit=0.1):
    total = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    return [gradient * min(1, limit / (total + 1e-6)) for gradient in gradients]


def by_value(gradients):
    return [gradient.clamp(-0.01, 0.01) for gradient in gradients]


def fp16(**options):
    return {"plugins": scaled_fp16(init_scale=1024)} | options


def sharded(**options):
    return {"strategy": raygrad.ShardedStrategy()} | options


class OldToy(Steps, pl.LightningModule):
    pass


class Manual(Toy):
    """Clips by itself, before Lightning's hook for the step."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.1)
        optimizer.step()


class ManualAccumulation(Manual):
    synchronise_each = True

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=self.synchronise_each or batch_idx % 2 == 1):
            self.manual_backward(self.loss(batch))
        if batch_idx % 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


class ManualAccumulationWithoutSync(ManualAccumulation):
    synchronise_each = False


class TwoOptimizers(Manual):
    """As in a GAN, each backward pass also fills the other optimizer's gradients, which that one then zeroes."""

    def training_step(self, batch, batch_idx):
        for optimizer, set_to_none in zip(self.optimizers(), (True, False), strict=True):
            optimizer.zero_grad(set_to_none)
            self.manual_backward(self.loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        rest = [*self.net.embed.parameters(), *self.net.head.parameters()]
        return torch.optim.Adam(self.net.blocks.parameters(), 0.01), torch.optim.SGD(rest, 0.1)


class ClipsInAHook(Toy):
    def on_after_backward(self):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


class Frozen(Toy):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].requires_grad_(False)


class UnfrozenLater(Frozen):
    def configure_optimizers(self):
        return torch.optim.AdamW([one for one in self.parameters() if one.requires_grad])

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 3:
            self.net.blocks[0].requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.net.blocks[0].parameters())})


class Branching(Net):
    """One layer that no rank uses, and one that only rank 0 does."""

    def __init__(self):
        super().__init__()
        self.unused, self.rare = nn.Linear(2, 2), nn.Linear(12, 1)

    def forward(self, batch):
        return super().forward(batch) + (self.rare(self.embed(batch["x"])).mean() if my_rank() == 0 else 0)


class Recomputing(Net):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant

    def forward(self, batch):
        hidden = self.embed(batch["x"])
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(self.head(hidden), batch["y"])


class Compiled(Toy):
    def configure_model(self):
        self.net.compile(backend="aot_eager", fullgraph=True)


class OwnCommHook(Toy):
    def on_fit_start(self):
        self.trainer.strategy.model.register_comm_hook(None, allreduce_hook)


class Fsdp(Toy):
    def mesh(self):
        return self.device_mesh["data_parallel"]

    def configure_model(self):
        mesh = self.mesh()
        for part in (*self.net.blocks, self.net):
            fully_shard(part, mesh=mesh)


class Hybrid(Fsdp):
    def mesh(self):
        return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("replicate", "shard"))


class TensorParallel(Toy):
    def configure_model(self):
        plan = {"0.0": ColwiseParallel(), "1.0": RowwiseParallel()}
        parallelize_module(self.net.blocks, self.device_mesh["tensor_parallel"], plan)


def data_parallel(**options):
    return {"strategy": ModelParallelStrategy(dist.get_world_size(), 1)} | options


FUSED = partial(Toy, fused=True)
NO_OWN = ["no rank's own gradient"]

SETUPS = {
    "plain": Setup(worlds=(1, 2, 3)),
    "pytorch_lightning": Setup(OldToy, package=pl),
    "bf16-mixed": Setup(options=lambda: {"precision": "bf16-mixed"}),
    "bf16-true": Setup(
        options=lambda: {"precision": "bf16-true", "gradient_clip_val": 0.1}, clip=by_norm, tolerance=1e-2
    ),
    "64": Setup(options=lambda: {"precision": "64-true"}),
    "fp16": Setup(options=lambda: fp16(gradient_clip_val=0.1), clip=by_norm),
    "fp16 by value": Setup(
        options=lambda: fp16(gradient_clip_val=0.01, gradient_clip_algorithm="value"), clip=by_value
    ),
    "fp16 fused": Setup(FUSED, lambda: fp16(accumulate_grad_batches=2)),
    "accumulation": Setup(options=lambda: {"accumulate_grad_batches": 2}),
    "clipping by norm": Setup(options=lambda: {"gradient_clip_val": 0.1}, clip=by_norm),
    "clipping by value": Setup(
        partial(Toy, torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),  # whose step changes .grad
        lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
        clip=by_value,
    ),
    "clipping in a hook": Setup(ClipsInAHook, clip=by_value),
    "manual": Setup(Manual, clip=by_norm),
    "manual accumulation": Setup(ManualAccumulation, clip=list, has_own=False, says=NO_OWN),
    "manual accumulation without sync": Setup(ManualAccumulationWithoutSync, clip=list),
    "two optimizers": Setup(TwoOptimizers, clip=list),
    "lbfgs": Setup(partial(Toy, torch.optim.LBFGS, lr=0.5, max_iter=3), worlds=(1,)),
    "frozen": Setup(Frozen),
    "unfrozen later": Setup(UnfrozenLater, worlds=(1,)),
    "unused": Setup(partial(Toy, net=Branching), lambda: {"strategy": "ddp_find_unused_parameters_true"}, worlds=(2,)),
    "tied": Setup(partial(Toy, net=partial(Net, tied=True))),
    "sparse": Setup(partial(Toy, torch.optim.SGD, net=partial(Net, sparse=True))),
    "recomputed": Setup(partial(Toy, net=partial(Recomputing, False))),
    "recomputed reentrantly": Setup(partial(Toy, net=partial(Recomputing, True))),
    "compiled": Setup(Compiled),
    "own comm hook": Setup(OwnCommHook, worlds=(2,)),
    "bucket views": Setup(
        options=lambda: {"strategy": DDPStrategy(gradient_as_bucket_view=True, bucket_cap_mb=1e-4)}, worlds=(2,)
    ),
    "static graph": Setup(options=lambda: {"strategy": DDPStrategy(static_graph=True)}, worlds=(2,)),
    "fit twice": Setup(fits=2),
    "DistributedAdam under ddp": Setup(lambda: Toy(raygrad.DistributedAdam, max_grad_norm=0.1), clip=by_norm),
    "sharded": Setup(lambda: Toy(raygrad.DistributedAdam), sharded, worlds=(2, 3)),
    "sharded, accumulated and clipped": Setup(
        options=lambda: sharded(accumulate_grad_batches=2, gradient_clip_val=0.1), worlds=(2,), clip=by_norm
    ),
    "sharded by value": Setup(
        options=lambda: sharded(gradient_clip_val=0.01, gradient_clip_algorithm="value"), worlds=(2,), clip=by_value
    ),
    "sharded fp16": Setup(options=lambda: sharded(**fp16(gradient_clip_val=0.1)), worlds=(2,), clip=by_norm),
    "sharded manual": Setup(Manual, sharded, worlds=(2,), clip=by_norm, says=["all-reduce"]),
    "fsdp2": Setup(Fsdp, data_parallel, worlds=(2,)),
    "fsdp2 accumulated": Setup(
        Fsdp, lambda: data_parallel(accumulate_grad_batches=2), worlds=(2,), has_own=False, says=NO_OWN
    ),
    "hybrid sharding": Setup(Hybrid, data_parallel, worlds=(4,)),
    "tensor parallel": Setup(
        partial(TensorParallel, foreach=False),
        lambda: {"strategy": ModelParallelStrategy(1, 2)},
        worlds=(2,),
        has_own=False,
        same_batches=True,
        says=NO_OWN,
    ),
}
