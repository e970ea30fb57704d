"""GradientChecker beside torch.autograd.gradcheck: time, false failures, and planted faults.

python -m benchmarks.bench_checker [speed] [layers] [faults] [narrow] [distilgpt2] [--seeds N]

distilgpt2 downloads that model.
"""

import argparse
import statistics
import time
import timeit
from collections import Counter

import torch
from torch import nn
from torch.autograd import gradcheck

from benchmarks.common import hardware, print_table
from raygrad import GradientCheckConfig, GradientChecker
from tests.checking import layers as torch_layers
from tests.checking.planted import FAULTS, Apply, CoarseInside, Custom, Model, OnlyIn, kinky, loss_on_a_batch

STATUSES = ("passed", "undetermined", "failed")


def check(module, loss, seed=0):
    return GradientChecker(GradientCheckConfig(seed=seed)).check_module(module, loss)


def gradcheck_of(module, data, loss, **options):
    """A call of gradcheck on all parameters of a float64 module."""
    weights = dict(module.named_parameters())

    def function(*values):
        return loss(torch.func.functional_call(module, dict(zip(weights, values, strict=True)), data))

    return lambda: gradcheck(function, list(weights.values()), **options)


def speed(arguments):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10)).double()
    data, labels = torch.randn(32, 128, dtype=torch.float64), torch.randint(10, (32,))
    size = sum(one.numel() for one in module.parameters())

    def loss(output):
        return nn.functional.cross_entropy(output, labels)

    def ours():
        assert check(module, lambda module: loss(module(data)))

    def cpu_seconds(function, rounds):
        return statistics.median(timeit.repeat(function, timer=time.process_time, number=1, repeat=rounds))

    seconds = {
        "check_module": cpu_seconds(ours, 11),
        "gradcheck, fast mode": cpu_seconds(gradcheck_of(module, data, loss, fast_mode=True), 11),
        "gradcheck": cpu_seconds(gradcheck_of(module, data, loss), 1),
    }
    rows = [(name, value, value / seconds["check_module"]) for name, value in seconds.items()]
    print_table(f"{size:,} parameters, batch 32", ("", "CPU seconds", "times check_module's"), rows)


def tally(results):
    counts = Counter(one.status for one in results)
    return [counts[status] for status in STATUSES]


def layers(arguments):
    results = {
        (name, seed): check(*torch_layers.case(name, seed), seed)
        for name in torch_layers.LAYERS
        for seed in range(arguments.seeds)
    }
    for case, result in results.items():
        if not result:
            print(case, result)
    row = (
        len(torch_layers.LAYERS),
        arguments.seeds,
        *tally(results.values()),
        max(one.tolerance for one in results.values()),
    )
    print_table("torch.nn's layers", ("layers", "seeds", *STATUSES, "loosest tolerance"), [row])


def fast_mode_passes(model):
    batch = {"x": torch.randint(24, (16,)), "y": torch.randint(24, (16,))}
    return gradcheck_of(model.double().eval(), batch, lambda loss: loss, fast_mode=True, raise_exception=False)()


def faults(arguments):
    rows = []
    for fault in (None, *FAULTS):
        results, peer = [], 0
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            model = Model(Custom(fault, ("input", "weight")[seed % 2]))
            results.append(check(model, loss_on_a_batch(), seed))
            peer += not fast_mode_passes(model)
        rows.append((fault or "none", *tally(results), sum(one.place == "blocks.1.middle" for one in results), peer))
    print_table("Planted faults", ("fault", *STATUSES, "right place", "failed by gradcheck's fast mode"), rows)


def coarse(factor):
    return Apply(lambda x: CoarseInside.apply(x, factor))


NARROW = {
    "float32 only": lambda by: (Model(OnlyIn(torch.float32, coarse(by))), loss_on_a_batch()),
    "float32 inside": lambda by: (Model(coarse(by)), loss_on_a_batch()),
    "float32 only, in a ReLU CNN": lambda by: kinky(OnlyIn(torch.float32, coarse(by))),
    "float32 inside, in a ReLU CNN": lambda by: kinky(coarse(by)),
}


def narrow(arguments):
    rows = []
    for name, build in NARROW.items():
        for factor in (1, 1.01):
            results = []
            for seed in range(arguments.seeds):
                torch.manual_seed(seed)
                results.append(check(*build(factor), seed))
            tolerances = torch.tensor([one.tolerance for one in results])
            rows.append((name, factor, *tally(results), tolerances.nanmedian().item()))
    print_table("Kernels that lack float64", ("kernel", "gradient times", *STATUSES, "median tolerance"), rows)


def distilgpt2(arguments):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    model = AutoModelForCausalLM.from_pretrained(name).train()
    tokens = AutoTokenizer.from_pretrained(name)("A wrong gradient still trains, only worse.", return_tensors="pt")
    start = time.process_time()
    result = check(model, lambda model: model(**tokens, labels=tokens["input_ids"]).loss)
    print(
        f"\ndistilgpt2, with dropout: {result.evaluations} passes, {time.process_time() - start:.0f} s of CPU\n{result}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, layers, faults, narrow, distilgpt2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--seeds", type=int, default=20)
    given = parser.parse_args()
    torch.set_num_threads(1)
    print(hardware())
    for part in given.parts:
        parts[part](given)
