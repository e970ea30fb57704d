"""The actor tree: steps a second from many simulated ranks, and memory and folder size over a long run."""

import argparse
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import ray

from benchmarks.common import GPT2_124M, hardware, print_table
from raygrad import Run
from raygrad.aggregation.messages import Delivery, Poll, RunKey
from raygrad.aggregation.root import RunAggregator
from raygrad.cluster import processes
from raygrad.cluster.actors import NodeActor, RootActor
from raygrad.cluster.embedded import embedded_ray
from raygrad.health.silence import Place
from raygrad.stats import bins, record, step
from raygrad.stats.step import StepFigures, WeightCopy
from raygrad.store import attempts
from raygrad.store.manifest import Attempt

SHAPES = {name: list(shape) for name, shape in GPT2_124M.items()} | {"extra.weight": [8, 8], "extra.bias": [8]}
NODE_SIZE = 8
STEPS_A_MESSAGE = 5  # ranks send twice a second


def random_records(random):
    records = random.lognormal(sigma=0.1, size=(len(SHAPES), record.WIDTH))
    records[:, [record.COUNT, record.ZEROS, record.NONFINITE]] = 1000, 0, 0
    return records


def simulate(number, ranks, random, weights):
    """One step of some ranks, already merged."""
    per_rank = np.column_stack([ranks, [[number, 0, 8, 0, 0, 0, 0]] * len(ranks)]).astype(float)
    per_rank[:, step.LOSS] = random.lognormal(sigma=0.03, size=len(ranks))
    per_rank[:, step.DATA :] = random.lognormal(-5, 0.1, (len(ranks), 4))
    figures = StepFigures(number, 0, 0, 1e-3 / (1 + number), per_rank, np.ones(len(SHAPES), bool), clip_limit=1.0)
    figures.own_norms = random.lognormal(sigma=0.1, size=(len(ranks), len(SHAPES)))
    figures.gradient = random_records(random)
    figures.weights = [WeightCopy(list(ranks), weights, np.zeros(len(SHAPES), np.int64))]
    if number % 50 == 0:
        figures.sums[step.UPDATE_SQUARES] = random.random((2, len(SHAPES)))
    for subject in step.HISTOGRAMS if number % 500 == 0 else ():
        figures.sums[subject] = random.integers(100_000, size=(len(SHAPES), bins.BINS)) * (
            np.arange(bins.BINS) % 6 == 0
        )
    return figures


def begin(folder, world_size):
    attempts.begin(folder, SHAPES, Attempt(0, ["node"] * world_size, monitored=True), None)
    return RunKey(folder, 0)


def messages(run, groups, steps):
    """For each half second of training, the message of each group of ranks."""
    random = np.random.default_rng(0)
    for first in range(0, steps, STEPS_A_MESSAGE):
        weights = {number: random_records(random) for number in range(first, first + STEPS_A_MESSAGE)}
        figures = [[simulate(number, ranks, random, same) for number, same in weights.items()] for ranks in groups]
        places = [dict.fromkeys(ranks, Place("forward", first, 0, first, (first, 0))) for ranks in groups]
        yield [pickle.dumps(Delivery(run, *both, NODE_SIZE)) for both in zip(figures, places, strict=True)]


def rate(method, rounds):
    """Steps a second through a real actor. The first round starts it, and making the messages is not timed."""
    seconds = []
    for batch in rounds:
        started = time.perf_counter()
        ray.get([method.remote(message) for message in batch])
        seconds.append(time.perf_counter() - started)
    return STEPS_A_MESSAGE * len(seconds[1:]) / sum(seconds[1:])


class Sink:
    def add(self, delivery):
        pass


def throughput(folder, world_size, steps):
    with embedded_ray(processes.make_scratch(), num_cpus=3):
        run, root = begin(folder, world_size), ray.remote(RootActor).remote()
        nodes = [range(first, first + NODE_SIZE) for first in range(0, world_size, NODE_SIZE)]
        root_rate = rate(root.add, messages(run, nodes, steps))
        memory = psutil.Process(ray.get(root.__ray_call__.remote(lambda _: psutil.Process().pid))).memory_info().rss
        ray.get(root.close.remote())
        assert Run(folder).history()["ranks"].tolist() == [world_size] * steps

        sink = ray.remote(Sink).options(name="sink").remote()
        node = ray.remote(NodeActor).remote("sink")
        node_rate = rate(node.receive, messages(run, [[rank] for rank in range(NODE_SIZE)], 500))
        ray.kill(sink)
    rows = [
        [f"root, {world_size:,} ranks", f"{root_rate:.1f}", f"{memory / 1e6:.0f} MB"],
        [f"one node, {NODE_SIZE} ranks", f"{node_rate:.0f}", ""],
    ]
    print_table(f"Actors, {len(SHAPES)} tensors", ["actor", "steps a second", "memory"], rows)


def long_run(folder, steps):
    run, random = begin(folder, NODE_SIZE), np.random.default_rng(0)
    aggregator, rows = RunAggregator(run), []
    for first in range(0, steps, 100):
        figures = [simulate(n, range(NODE_SIZE), random, random_records(random)) for n in range(first, first + 100)]
        aggregator.add(Delivery(run, figures, {}, NODE_SIZE))
        if first + 100 in (steps // 10, steps // 2, steps):
            aggregator.poll(Poll(run, series_after=first))
            size = sum(path.stat().st_size for path in folder.rglob("*.*"))
            rows.append([f"{first + 100:,}", f"{psutil.Process().memory_info().rss / 1e6:.0f}", f"{size / 1e6:.0f}"])
    print_table(f"A long run, {NODE_SIZE} ranks", ["steps", "root's memory, MB", "folder, MB"], rows)
    print(f"Alerts: {len(Run(folder).alerts())}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="0 leaves this part out")
    parser.add_argument("--steps", type=int, default=100_000, help="of the long run; 0 leaves it out")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        if arguments.steps:
            long_run(Path(folder, "long"), arguments.steps)
        if arguments.ranks:
            throughput(Path(folder, "wide"), arguments.ranks, steps=400)


if __name__ == "__main__":
    main()
