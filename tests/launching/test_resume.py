"""Saving, stopping and resuming as inside a launch, on real ranks but with no Ray."""

import dataclasses
import os
import pickle
import random
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, RandomSampler

import raygrad
from raygrad.aggregation.messages import News
from raygrad.callbacks import launched, position
from raygrad.cluster import worker
from raygrad.cluster.link import Link
from raygrad.store.storage import Storage
from tests.callbacks import toy
from tests.launching import job


class Nobody(Link):
    """Stands in for the actors and the driver."""

    wants_stop = False

    def send(self, target, message):
        return pickle.dumps(News(answered=True))

    def tell(self, kind, content):
        pass

    def call(self, target, *args):
        return target(*args) if callable(target) else super().call(target, *args)


def become_worker(folder, **changes):
    rank, size = dist.get_rank(), dist.get_world_size()
    plan = dataclasses.replace(worker.Plan("id", "host", os.getpid(), Storage(folder), 1, None, 99), **changes)
    worker.become(me := worker.Worker(rank, rank, 0, size, size, None, plan, Nobody(), Nobody()))
    return me


def inside(folder, function=job.weights, plan=(), **options):
    me = become_worker(folder, **dict(plan))
    try:
        return function(callbacks=[], **options)
    except worker.Stopped:
        return me.outcome.stopped_at
    finally:
        worker.become(None)


def saved(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("checkpoints/*"))


def go_back_to(step, folder):
    for later in saved(folder)[saved(folder).index(step) + 1 :]:
        os.remove(Storage(folder).checkpoint(later))  # noqa: PTH107


class Stream(IterableDataset):
    def __iter__(self):
        return (job.Noisy()[index] for index in torch.randperm(32).tolist())


class Counting:
    """A loader with a state of its own, and no length."""

    start = at = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        return self

    def __next__(self):
        if self.at == 8:
            raise StopIteration
        self.at += 1
        return torch.full((4, 8), self.at / 8 + dist.get_rank()), torch.arange(4)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def own_generator():
    return DataLoader(job.Noisy(), 8, sampler=RandomSampler(job.Noisy(), generator=torch.Generator().manual_seed(1)))


def stream():
    return DataLoader(Stream(), 4)


def with_workers(data=job.Noisy, batch=4, workers=1, **options):
    shuffle = data is job.Noisy
    return DataLoader(data(), batch, shuffle, num_workers=workers, multiprocessing_context="fork", **options)


SETUPS = {
    "plain": {},
    "accumulation, validation within epochs": {"accumulate_grad_batches": 3, "val_check_interval": 4},
    "own generator": {"loader": own_generator, "use_distributed_sampler": False},
    "iterable": {"loader": stream},
    "stateful": {"loader": Counting},
    "loader workers": {"loader": with_workers},
    "persistent workers, iterable": {"loader": partial(with_workers, Stream, persistent_workers=True)},
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(setup, ranks, tmp_path):
    options = SETUPS[setup] | {"max_steps": 20}
    expected = ranks(2).run(job.weights, callbacks=[], devices=2, **options)  # Lightning's own loop, saving nothing
    assert ranks(2).run(inside, tmp_path, **options) == expected
    for step in (15, 8, 3):  # before an epoch's last batch, at its start, and within the first
        go_back_to(step, tmp_path)
        assert ranks(2).run(inside, tmp_path, **options) == expected, step


@pytest.mark.parametrize("end", [8, 11])
def test_a_finished_run_can_be_made_longer(end, ranks, tmp_path):
    expected = ranks(2).run(inside, tmp_path / "whole", max_steps=14)
    ranks(2).run(inside, tmp_path, max_steps=end)
    assert ranks(2).run(inside, tmp_path, plan={"id": "later"}, max_steps=14) == expected
    assert torch.load(Storage(tmp_path).checkpoint(14), weights_only=True)["global_step"] == 14


class SaveAndHalt(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            raise raygrad.TrainingStopped("halt", launched.save_now(trainer))


def halted_at(step, **options):
    with pytest.raises(raygrad.TrainingStopped) as error:
        job.fit(**options | {"callbacks": [SaveAndHalt(step)]})
    return error.value.checkpoint


@pytest.mark.parametrize("setup", ["plain", "stateful"])
def test_a_checkpoint_from_a_batchs_last_hook_resumes_exactly(setup, ranks, tmp_path):
    options = SETUPS[setup] | {"max_steps": 20, "val_check_interval": 4}
    for step in 4, 8, 9:  # a validation is due, the epoch's end too, and neither
        paths = ranks(2).run(inside, tmp_path, partial(halted_at, step), {"checkpoint_steps": None}, **options)
        assert paths == [Storage(tmp_path).checkpoint(step)] * 2
    assert ranks(2).run(inside, tmp_path, **options) == ranks(2).run(job.weights, callbacks=[], devices=2, **options)
    assert ranks(2).run(halted_at, 1, devices=2) == [None, None], "outside a launch"


def ask_to_stop(trainer):
    worker.current().driver.wants_stop = trainer.global_step >= 2 and trainer.is_global_zero


def test_a_stop_comes_at_one_step_and_never_within_an_accumulation(ranks, tmp_path):
    options = {"plan": {"checkpoint_steps": None}, "accumulate_grad_batches": 4, "max_steps": 6}
    assert ranks(2).run(inside, tmp_path, at_batch=ask_to_stop, **options) == [3, 3]
    assert saved(tmp_path) == [3]
    assert ranks(2).run(inside, tmp_path, **options) == ranks(2).run(inside, tmp_path / "whole", **options)


def test_saves_by_time_keep_the_newest(ranks, tmp_path):
    ranks(2).run(inside, tmp_path, plan={"checkpoint_steps": None, "checkpoint_minutes": 1e-9, "keep_checkpoints": 3})
    assert len(saved(tmp_path)) == 3
    assert saved(tmp_path)[0] > 20


def seen(**options):
    with toy.said() as messages:
        return job.fit(max_steps=-1, max_epochs=1, **options).seen, "\n".join(messages)


def test_with_fewer_ranks_each_sample_is_still_seen_once(ranks, tmp_path):
    before = ranks(2).run(inside, tmp_path, seen)
    go_back_to(3, tmp_path)
    [(after, said)] = ranks(1).run(inside, tmp_path, seen)
    assert sorted(before[0][0][:12] + before[1][0][:12] + after) == list(range(64))
    assert "global batch has changed: 1 ranks go on from 2" in said


def next_draw(**options):
    job.fit(**options)
    return torch.rand(()).item()


def test_an_added_rank_with_a_seed_of_its_own_copies_no_others_dropout(ranks, tmp_path):
    ranks(1).run(inside, tmp_path, max_steps=3)
    assert len(set(ranks(2).run(inside, tmp_path, next_draw, {"id": "later"}, max_steps=5))) == 2


def skipping(**options):
    with toy.said() as messages, pytest.MonkeyPatch.context() as patch:
        patch.setattr(position, "_REPLAYING_SECONDS", 0)
        return job.weights(**options), "\n".join(messages)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_slow_loader_is_not_read_again_and_still_draws_alike(persistent, ranks, tmp_path):
    loader = partial(with_workers, batch=2, workers=2, prefetch_factor=1, persistent_workers=persistent)
    options = {"loader": loader, "max_steps": 35}  # 16 an epoch
    expected = ranks(2).run(inside, tmp_path, **options)
    for step in 26, 31:  # the second is saved by a run that has skipped
        go_back_to(step, tmp_path)
        weights, said = zip(*ranks(2).run(inside, tmp_path, skipping, **options), strict=True)
        assert (list(weights), "skipped unread" in said[0]) == (expected, True)


def torch_draw():
    return torch.rand(())


def python_draw():
    return random.random()


class Buffered(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        waiting = list(range(32))
        while waiting:
            yield torch.ones(8), waiting.pop(int(self.draw() * len(waiting)))


@pytest.mark.parametrize("draw", [torch_draw, python_draw], ids=["dropout's", "another"])
def test_an_order_that_cannot_be_replayed_is_warned_of(draw, ranks, tmp_path):
    options = {"loader": partial(DataLoader, Buffered(draw), 4)}
    before = ranks(2).run(inside, tmp_path, seen, **options)[0][0]
    go_back_to(4, tmp_path)
    after, said = ranks(2).run(inside, tmp_path, seen, **options)[0]
    assert (after == before[16:]) == ("generator of its own" not in said) == (draw is python_draw)


def two_fits(**options):
    def stop_early(trainer):
        trainer.should_stop = trainer.global_step >= 2

    return job.weights(stop_early, **options), job.weights(**options)


def test_each_fit_of_a_function_resumes_from_its_own_checkpoint(ranks, tmp_path):
    expected = ranks(2).run(inside, tmp_path, two_fits, max_steps=6)
    go_back_to(2, tmp_path / "fit-2")
    assert ranks(2).run(inside, tmp_path, two_fits, max_steps=6) == expected
    assert (saved(tmp_path)[-1], saved(tmp_path / "fit-2")[-1]) == (3, 6)


def refusal(folder, **options):
    with pytest.raises(raygrad.ConfigurationError) as error:
        inside(folder, **options)
    return str(error.value)


@pytest.mark.parametrize(("strategy", "devices"), [("auto", 1), ("ddp_spawn", 2), ("ddp", 4)])
def test_a_strategy_that_cannot_work_is_refused(strategy, devices, ranks, tmp_path):
    for message in ranks(2).run(refusal, tmp_path, strategy=strategy, devices=devices):
        assert "Pass strategy=raygrad.ShardedStrategy()" in message
