"""How many planted faults the detectors name rightly and in time, and how often they alert on a healthy run."""

import argparse
import copy
import itertools
import random
from collections import Counter

import numpy as np
import torch

from benchmarks.common import hardware, print_table
from benchmarks.detectors.models import MODELS
from benchmarks.detectors.training import FAULTS, Fault, Training
from raygrad.health.series import Thresholds
from raygrad.health.watch import Watch

WORLD_SIZES = (2, 4, 8)
FAULT_STEPS = (200, 700, 1300)


def record(model, world_size, seed, steps):
    """A healthy run's figures, and for each fault those of a branch from it."""
    training, choose = Training(MODELS[model], world_size, seed, steps), random.Random(seed)
    healthy, branches = [], []
    for step in range(steps):
        for name, (_, deadline, _) in FAULTS.items() if step in FAULT_STEPS else ():
            # Not a bias before a normalisation, whose gradient is nothing but rounding.
            live = np.flatnonzero(healthy[-1].own_norms[0] > 1e-5).tolist()
            fault, branch = (
                Fault(name, choose.randrange(world_size), choose.choice(live), step),
                copy.deepcopy(training),
            )
            branches.append((fault, [branch.advance(fault) for _ in range(deadline)]))
        healthy.append(training.advance())
    return training.shapes, healthy, branches


def judge(shapes, healthy, branches):
    """The false alerts, and for each fault whether it was named, with the alerts that it raised."""
    watch = Watch(shapes, ["node"] * len(healthy[0].per_rank), Thresholds(), alike_hardware=True)
    false_alerts, outcomes = [], []
    for figures in healthy:
        for fault, steps in branches:
            if fault.step == figures.step:
                branch = copy.deepcopy(watch)
                alerts = [alert for one in steps for alert in branch.add(one).alerts]
                outcomes.append((fault, any(names(alert, fault, list(shapes)) for alert in alerts), alerts))
        false_alerts += watch.add(figures).alerts
    return false_alerts, outcomes


def names(alert, fault, parameters):
    kind, _, has_parameter = FAULTS[fault.name]
    rank = None if kind == "vanishing" else fault.rank
    return (alert.kind, alert.rank) == (kind, rank) and (
        not has_parameter or alert.parameter == parameters[fault.parameter]
    )


def report(runs):
    planted, named, false_alerts, steps = Counter(), Counter(), [], 0
    for model, recorded in runs:
        alerts, outcomes = judge(*recorded)
        false_alerts += [f"{model}: {alert}" for alert in alerts]
        steps += len(recorded[1])
        planted.update((fault.name, model) for fault, _, _ in outcomes)
        named.update((fault.name, model) for fault, hit, _ in outcomes if hit)
    rows = [[name, *(f"{named[name, model]}/{planted[name, model]}" for model in MODELS)] for name in FAULTS]
    print_table("Faults named rightly and in time", ["fault", *MODELS], rows)
    print(f"In all: {named.total()} of {planted.total()}, {named.total() / planted.total():.1%}")
    print(f"False alerts: {len(false_alerts)} in {steps:,} healthy steps", *false_alerts, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[12])
    parser.add_argument("--steps", type=int, default=2000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    cases = itertools.product(MODELS, WORLD_SIZES, arguments.seeds)
    report((model, record(model, size, 100 * seed + size, arguments.steps)) for model, size, seed in cases)


if __name__ == "__main__":
    main()
