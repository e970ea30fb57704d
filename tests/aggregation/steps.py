"""Made-up figures, for testing the actors' logic without torch or Ray."""

import numpy as np

from raygrad.aggregation.messages import Delivery, Poll, RunKey
from raygrad.aggregation.root import RunAggregator
from raygrad.health.silence import FINISHED, Place
from raygrad.stats import record
from raygrad.stats.step import StepFigures, WeightCopy, combine
from raygrad.store import attempts
from raygrad.store.manifest import Attempt

SHAPES = {"a.weight": [2, 2], "a.bias": [2], "b.0.weight": [2, 2]}


def records_of(norms):
    """Of tensors that hold one value each."""
    records = record.empty(len(norms))
    for row, norm in zip(records, norms, strict=True):
        row[:] = (1, norm, 0, norm, norm, 0, 0) if np.isfinite(norm) else (*record.EMPTY[:-1], np.isinf(norm))
    return records


def rank_step(step, rank, own=(1.0, 2.0, 2.0), averaged=None, weights=(1.0, 1.0, 1.0), loss=1.0):
    """Rank 0 has the whole share of the averaged gradient, which by default is like its own."""
    per_rank = np.array([[rank, step, loss, 8, 0.001, 0.01, 0.001, 0.001]])
    figures = StepFigures(step, 0, 0, 0.1, per_rank, np.ones(len(own), bool), own_norms=np.array([own], float))
    figures.gradient = records_of(own if averaged is None else averaged) if rank == 0 else record.empty(len(own))
    figures.weights = [WeightCopy([rank], records_of(weights), np.zeros(len(own), np.int64))]
    return figures


def whole_step(step, own_by_rank):
    averaged = np.mean(own_by_rank, axis=0)
    return combine([rank_step(step, rank, own, averaged) for rank, own in enumerate(own_by_rank)])


def begin(folder, world_size=1, first_step=0, shapes=SHAPES, lineage=None, **settings):
    attempt = Attempt(first_step, [f"node-{rank}" for rank in range(world_size)], monitored=True, **settings)
    return RunKey(folder, attempts.begin(folder, shapes, attempt, lineage).attempt)


def finish(aggregator, run, world_size=1):
    aggregator.add(Delivery(run, [], dict.fromkeys(range(world_size), Place(FINISHED, 0, 0, 0, (0, 0))), world_size))
    news = aggregator.poll(Poll(run, closing=True))
    assert news.answered
    return news


def write_run(folder, steps, world_size=1, **options):
    run = begin(folder, world_size, steps[0].step, **options)
    aggregator = RunAggregator(run)
    aggregator.add(Delivery(run, steps, {}, world_size))
    return finish(aggregator, run, world_size)
