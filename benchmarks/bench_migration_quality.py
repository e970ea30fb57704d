"""Does a migration spike, and does it stall? Each pair to and from AdamW, beside a fresh optimizer.

Each source is trained once, and every switch branches from it onto the same batches. With --cache, the
runs that do not use raygrad's migration are kept, so that an interrupted benchmark goes on where it stopped.
"""

import argparse
import copy
import functools
import itertools
import json
import math
import statistics
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

import raygrad
from benchmarks.common import hardware, print_table
from benchmarks.migration_tasks import TASKS
from raygrad.migration.registry import adapter_named
from raygrad.optim.muon import hidden_matrices

SWEEP = (1 / 9, 1 / 3, 1, 3, 9)
ALLOWED_RISE = 0.01
WANTED_SHARE = 0.8


class Study:
    def __init__(self, name, seed, cache):
        self.task, self.seed, self.file = TASKS[name](), seed, cache / f"{name}-{seed}.json"
        self.curves = json.loads(self.file.read_text()) if self.file.exists() else {}
        self.source = functools.lru_cache(1)(self._source)

    def fresh(self, model, kind, lr):
        adapter, group = adapter_named(kind), {"params": list(model.parameters())}
        if kind == "muon":
            group["matrices"] = hidden_matrices(model)
        return adapter.optimizer_class([group], lr=lr, **adapter.defaults)

    def train(self, model, optimizer, steps, generator):
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model, *self.task.batch(generator)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    def _source(self, kind):
        file = self.file.with_name(f"{self.file.stem}-{kind}.pt")
        torch.manual_seed(self.seed)
        model = self.task.model()
        if not file.exists():
            optimizer, generator = self.fresh(model, kind, 0.0), torch.Generator().manual_seed(self.seed)
            for step in range(self.task.steps_before):
                optimizer.param_groups[0]["lr"] = self.task.usual_rates[kind] * min(1, (step + 1) / 20)
                self.train(model, optimizer, 1, generator)
            torch.save((model.state_dict(), optimizer.state_dict(), [each.grad for each in model.parameters()]), file)
        return model, *torch.load(file, mmap=True)

    def branch(self, kind):
        model, weights, state, gradients = self.source(kind)
        model.load_state_dict(weights)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = copy.deepcopy(gradient)
        optimizer = self.fresh(model, kind, 1.0)
        optimizer.load_state_dict(copy.deepcopy(state))
        return model, optimizer

    def curve(self, model, optimizer, order=1):
        """The validation loss at the switch and at each look. A run that has plainly blown up is cut short."""
        generator, losses = torch.Generator().manual_seed(1000 * order + self.seed), []
        for done, look in itertools.pairwise((0, 0, *self.task.looks)):
            self.train(model, optimizer, look - done, generator)
            with torch.no_grad():
                losses.append(loss(model, *self.task.validation).item())
            if not losses[-1] < 1.2 * losses[0] and look >= 7:
                break
        return losses

    def cached(self, key, compute):
        if key not in self.curves:
            self.curves[key] = compute()
            self.file.write_text(json.dumps(self.curves))
        return self.curves[key]

    def unswitched(self, source, order=1):
        return self.cached(f"{source} order {order}", lambda: self.curve(*self.branch(source), order))

    def restarted(self, source, target, lr):
        def compute():
            model, _ = self.branch(source)
            return self.curve(model, self.fresh(model, target, lr))

        return self.cached(f"{source} {target} {lr:.3g}", compute)

    def migrated(self, source, target, gradients=True, **options):
        model, optimizer = self.branch(source)
        if not gradients:
            model.zero_grad()
        optimizer, report = raygrad.migrate(optimizer, target, model=model, step=self.task.steps_before, **options)
        return self.curve(model, optimizer), report.lr_after[0]

    def row(self, source, target, sweep, gradients):
        usual, baseline = self.task.usual_rates, self.unswitched(source)
        ours, lr = self.migrated(source, target, gradients)
        swept = [self.restarted(source, target, usual[target] * factor) for factor in sweep]
        best = max((gain(curve) for curve in swept if rise(curve) - rise(baseline) <= ALLOWED_RISE), default=math.nan)
        noise = statistics.stdev(gain(self.unswitched(source, order)) for order in (1, 2, 3)) if sweep[1:] else 0.0
        fresh = [self.restarted(source, target, usual[kind]) for kind in (source, target)]
        rises = [rise(curve) - rise(baseline) for curve in (ours, *fresh)]
        return (f"{source} to {target}", lr, *rises, gain(baseline), gain(ours), best, noise)


def loss(model, inputs, targets):
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def rise(curve):
    return max(value if math.isfinite(value) else math.inf for value in curve) / curve[0] - 1


def gain(curve):
    return curve[0] - statistics.mean(curve[-3:])


def show(name, rows):
    header = ["Switch", "Rate", "Extra rise", "Fresh, same rate", "Fresh, usual rate"]
    header += ["Gain, no switch", "Gain", "Best fresh gain", "Seed noise", "Share"]
    cells = [
        [
            switch,
            lr,
            *(f"{each:.1%}" for each in rises),
            *(f"{each:.3f}" for each in (own, ours, best, noise)),
            f"{ours / best:.0%}" if best > noise else "-",
        ]
        for switch, lr, *rises, own, ours, best, noise in rows
    ]
    print_table(name, header, cells)
    calm = sum(row[2] <= ALLOWED_RISE for row in rows)
    judged = [ours >= WANTED_SHARE * best for *_, ours, best, noise in rows if best > noise]
    print(f"\nExtra rise of at most {ALLOWED_RISE:.0%}: {calm} of {len(rows)}")
    print(f"At least {WANTED_SHARE:.0%} of the best fresh gain, if above the noise: {sum(judged)} of {len(judged)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["gpt", "conv"], help=", ".join(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pairs", nargs="*", help="such as adamw:lion; by default all to and from AdamW")
    parser.add_argument("--no-sweep", action="store_true", help="compare with the usual rate alone")
    parser.add_argument("--no-gradients", action="store_true", help="migrate after zero_grad, as from a checkpoint")
    parser.add_argument("--cache", type=Path, help="a folder")
    arguments = parser.parse_args()
    temporary = tempfile.TemporaryDirectory()
    cache = arguments.cache or Path(temporary.name)
    cache.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    print(hardware())
    for name in arguments.tasks:
        study = Study(name, arguments.seed, cache)
        others = [kind for kind in study.task.usual_rates if kind != "adamw"]
        pairs = [("adamw", kind) for kind in others] + [(kind, "adamw") for kind in others]
        pairs = [pair.split(":") for pair in arguments.pairs] if arguments.pairs else pairs
        sweep = (1,) if arguments.no_sweep else SWEEP
        show(name, [study.row(*pair, sweep, not arguments.no_gradients) for pair in pairs])


if __name__ == "__main__":
    main()
