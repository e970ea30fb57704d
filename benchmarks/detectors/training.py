"""Data-parallel training with the ranks taking turns in one process, and the faults that can be planted in it."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from raygrad.probes import transfer
from raygrad.probes.accumulation import Pass
from raygrad.probes.draft import Draft
from raygrad.probes.transfer import Measurement
from raygrad.stats import step
from raygrad.stats.measure import measure_records

# name: the alert that it should raise, within how many steps, and whether that should name the parameter
FAULTS = {
    "NaN in the forward pass": ("nonfinite", 5, False),
    "NaN in one gradient": ("nonfinite", 5, True),
    "one batch's loss x 100": ("explosion", 5, False),
    "one gradient x 1000, once": ("explosion", 5, True),
    "one gradient dies": ("vanishing", 5, True),
    "one rank's gradients x 3": ("outlier_rank", 20, False),
    "one rank's one gradient x 5": ("outlier_rank", 20, True),
    "one rank's labels shuffled": ("outlier_rank", 20, False),
    "one weight off by 0.01": ("replica_drift", 5, True),
    "one rank 20 ms slower": ("straggler", 20, False),
}


@dataclass(frozen=True)
class Fault:
    name: str
    rank: int
    parameter: int
    step: int


def rate_factor(step, steps):
    """Warm-up, then a cosine with a sudden threefold rise and a tenfold drop in it."""
    jump = 3 if 0.4 < step / steps < 0.5 else 0.1 if step / steps > 0.8 else 1
    return min((step + 1) / 50, 1) * (0.55 + 0.45 * math.cos(math.pi * step / steps)) * jump


class Training:
    def __init__(self, model, world_size, seed, steps):
        torch.manual_seed(seed)
        self.model, self.world_size, self.seed, self.steps, self.step = model(), world_size, seed, steps, 0
        self.parameters = list(self.model.parameters())
        self.shapes = {name: list(value.shape) for name, value in self.model.named_parameters()}
        self.optimizer = torch.optim.AdamW(self.parameters, fused=True)

    def advance(self, fault=None):
        """One step's figures, put together by the code that does so on real ranks."""
        everything = list(range(len(self.parameters)))
        drafts, own = zip(*(self._backward(rank, fault) for rank in range(self.world_size)), strict=True)
        for parameter, gradients in zip(self.parameters, zip(*own, strict=True), strict=True):
            parameter.grad = sum(gradients) / self.world_size
        averaged = measure_records([parameter.grad for parameter in self.parameters])
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.param_groups[0]["lr"] = 3e-3 * rate_factor(self.step, self.steps)
        self.optimizer.step()

        weights = measure_records(self.parameters)
        for rank, draft in enumerate(drafts):
            mine = everything[rank :: self.world_size]
            draft.gradient = Measurement(mine, averaged[mine])
            draft.weights, draft.shards = Measurement(everything, weights), np.zeros(len(everything), np.int64)
        if fault and fault.name == "one weight off by 0.01":
            replica = [parameter.detach().clone() for parameter in self.parameters]
            replica[fault.parameter].view(-1)[0] += 0.01
            drafts[fault.rank].weights = Measurement(everything, measure_records(replica))
        self.step += 1
        return step.combine([draft.finish() for draft in drafts])

    def _backward(self, rank, fault):
        here = fault.name if fault and (rank == fault.rank or fault.name == "one gradient dies") else None
        once = here if fault and self.step == fault.step else None
        generator = torch.Generator().manual_seed(hash((self.seed, self.step, rank)) % 2**32)
        started = time.perf_counter()
        inputs, labels = self.model.batch(generator)
        if here == "one rank's labels shuffled":
            labels = labels[torch.randperm(len(labels), generator=generator)]
        loaded = time.perf_counter()
        logits = self.model(inputs)
        loss = F.cross_entropy(logits * math.nan if once == "NaN in the forward pass" else logits, labels)
        loss = loss * (100 if once == "one batch's loss x 100" else 1)
        gradients = list(torch.autograd.grad(loss * (3 if here == "one rank's gradients x 3" else 1), self.parameters))
        done = time.perf_counter() + 0.02 * (here == "one rank 20 ms slower")
        factor = {"NaN in one gradient": math.nan, "one gradient x 1000, once": 1000}.get(once)
        factor = factor or {"one gradient dies": 1e-12, "one rank's one gradient x 5": 5}.get(here)
        if factor:
            gradients[fault.parameter] = gradients[fault.parameter] * factor

        order = list(reversed(range(len(gradients))))
        own = Measurement(order, measure_records(gradients[::-1]))
        backward = Pass(self.step, len(inputs), None, transfer.to_host(loss), 1, None, True, order, own)
        draft = Draft(self.step, 0, 0, self.step, rank, 0.0, np.ones(len(order), bool), None, [backward])
        draft.watches_gradients = draft.own_is_known = True
        draft.laps = [(step.DATA, started, loaded), (step.COMPUTE, loaded, done)]
        return draft, gradients
