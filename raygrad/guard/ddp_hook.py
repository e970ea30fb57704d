"""DDP's averaging, less the ranks whose share of a bucket is not finite."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from raygrad.optim.screen import Screen, make_up_for, may_be_set


def screen_buckets(ddp: DistributedDataParallel, screen: Screen) -> None:
    group = ddp.process_group

    @torch.compiler.disable
    def raygrad_screen(_: None, bucket: dist.GradBucket) -> Future[Tensor]:
        share = bucket.buffer().mul_(1 / group.size())
        share = share.coalesce() if share.is_sparse else share
        spoilt = screen.is_spoilt([_values(share)])
        if may_be_set(spoilt):
            _values(share).masked_fill_(spoilt, 0)
        count = spoilt.float()
        counted = dist.all_reduce(count, group=group, async_op=True).get_future()

        def finish(summed: Future[list[Tensor]]) -> Tensor:
            counted.wait()
            mean = summed.value()[0]
            make_up_for(count, mean, group.size())
            return mean

        return dist.all_reduce(share, group=group, async_op=True).get_future().then(finish)

    ddp.register_comm_hook(None, raygrad_screen)


def _values(tensor: Tensor) -> Tensor:
    return tensor.values() if tensor.is_sparse else tensor
