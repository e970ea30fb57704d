"""In every setup, the figures match a float64 reference, and the weights are those of a run without monitors."""

import numpy as np
import pytest
import torch

import raygrad
from tests.callbacks import toy
from tests.callbacks.setups import SETUPS

BATCHES = 6


def fit(setup, root, callbacks):
    module = setup.module()
    trainer = toy.trainer(root, setup.package, callbacks=callbacks, **setup.options())
    for epochs in range(1, setup.fits + 1):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, toy.batches(BATCHES, 0 if setup.same_batches else None))
    return toy.weights_of(module)


def fit_with_and_without(name, root):
    setup, reference = SETUPS[name], toy.Reference()
    unwatched = fit(setup, root, [reference.as_callback(setup.package)])
    monitors = [raygrad.GradientMonitor(histogram_interval=2), raygrad.WeightMonitor(update_interval=1)]
    with toy.said() as messages:
        watched = fit(setup, root, monitors)
    assert all(torch.equal(watched[name], unwatched[name]) for name in unwatched)
    assert monitors[0].run.folder == monitors[1].run.folder
    return reference.steps, monitors[0].run, messages


def averaged(steps):
    """Of one step on all ranks. A rank that did not use a parameter adds zeros."""
    names = {name for step in steps for name in step["own"]}
    return {name: sum(step["own"].get(name, 0) for step in steps) / len(steps) for name in names}


def norms_under(name, gradients_by_step):
    chosen = (
        [value for key, value in step.items() if f"{key}.".startswith(f"{name}." if name else "")]
        for step in gradients_by_step
    )
    return [toy.norm(tensors) for tensors in chosen if tensors]


def assert_series(run, name, expected, tolerance, **where):
    if not expected:
        with pytest.raises(raygrad.NotRecordedError):
            run.gradients(name, **where)
        return
    statistics = run.gradients(name, **where)
    assert list(statistics.norm_history) == pytest.approx(expected, rel=tolerance), (name, where)
    figures = statistics.average_norm, statistics.min_norm, statistics.max_norm
    assert figures == pytest.approx((np.mean(expected), min(expected), max(expected)), rel=tolerance)


def check_run(run, references, setup):
    """`references` holds each rank's steps."""
    steps = references[0]
    means = [averaged(step) for step in zip(*references, strict=True)]
    names = [None, "net.blocks", "net.blocks.1", *steps[0]["before"]]
    approx = lambda values: pytest.approx(values, rel=setup.tolerance)  # noqa: E731
    for optimizer in {step["optimizer"] for step in steps}:
        its = [index for index, step in enumerate(steps) if step["optimizer"] == optimizer]
        for name in names:
            assert_series(run, name, norms_under(name, [means[i] for i in its]), setup.tolerance, optimizer=optimizer)
            for rank, own in enumerate(references):
                known = setup.has_own or len(references) == 1
                expected = norms_under(name, [own[i]["own"] for i in its]) if known else []
                assert_series(run, name, expected, setup.tolerance, optimizer=optimizer, rank=rank)

    last = steps[-1]["after"]
    toy.assert_describes(run.weights(), last.values())
    toy.assert_describes(run.weights("net.head"), [value for name, value in last.items() if "head" in name])
    for name, value in last.items():
        toy.assert_describes(run.weights(name), [value])

    history = run.history()
    assert history["step"].tolist() == list(range(len(steps)))
    assert history["grad_norm"].tolist() == approx([toy.norm(mean.values()) for mean in means])
    assert history["weight_norm"].tolist() == approx([toy.norm(step["after"].values()) for step in steps])
    if setup.clip:
        assert history["clipped_grad_norm"].tolist() == approx([toy.norm(setup.clip(list(m.values()))) for m in means])
    else:
        assert history["clipped_grad_norm"].isna().all()
    by_rank = run.history("rank").pivot(index="rank", columns="step", values="loss")
    assert by_rank.to_numpy() == approx(np.array([[step["loss"] for step in own] for own in references]))

    by_parameter = run.history("parameter").set_index(["step", "parameter"])
    for index, step in enumerate(steps):
        for name in means[index]:
            before, after = step["before"][name].double(), step["after"][name].double()
            row = by_parameter.loc[index, name]
            assert row["update_ratio"] == pytest.approx(toy.norm([after - before]) / toy.norm([before]), rel=1e-5)
            assert (row["grad_norm"], row["weight_max"]) == approx((toy.norm([means[index][name]]), after.max().item()))

    counts, edges = run.histogram(of="gradients", step=0)
    values = torch.cat([value.flatten() for value in means[0].values()])
    expected = np.histogram(values * (1 + 1e-12), edges)[0]  # a value on an edge belongs to the outer bin
    assert counts.sum() == expected.sum()
    # Rounding moves a few values over an edge.
    assert np.abs(counts.cumsum() - expected.cumsum()).max() <= 1 + 2000 * setup.tolerance
    assert run.dropped_steps == 0


@pytest.mark.parametrize(("name", "world_size"), [(name, size) for name in SETUPS for size in SETUPS[name].worlds])
def test_figures_are_right_and_training_is_unchanged(name, world_size, ranks, tmp_path):
    if world_size == 1:
        results = [fit_with_and_without(name, tmp_path)]
    else:
        results = ranks(world_size).run(fit_with_and_without, name, tmp_path)
    references, runs, messages = zip(*results, strict=True)
    assert {run.folder for run in runs} == {raygrad.Run.open(tmp_path).folder}
    check_run(runs[0], references, SETUPS[name])

    # On a busy machine one rank may really be the slower for a while, but not within so few steps.
    assert runs[0].alerts() == []
    expected = SETUPS[name].says if world_size > 1 else []
    assert len(messages[0]) == len(expected), messages
    assert all(part in message for part, message in zip(expected, messages[0], strict=True))
    assert not any(messages[1:])
