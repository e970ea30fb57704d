"""Whatever happens to the actors, Ray or the disk, training goes on unchanged, and figures come back if they can."""

import resource
import threading
import time

import lightning as L
import psutil
import pytest
import torch

import raygrad
from raygrad.callbacks import session
from raygrad.cluster import channel, couriers, relay
from tests.callbacks import toy
from tests.programs import wait_for

BATCHES = 40


def find(name):
    """Among this process's own relay and Ray: the ranks of the test pools have theirs."""
    relays = [child for child in psutil.Process().children() if "raygrad.cluster.relay_process" in child.cmdline()]
    family = [*relays, *(process for one in relays for process in one.children(recursive=True))]
    return next(process for process in family if name in " ".join(process.cmdline()[:4]))


class Script(L.Callback):
    """Calls `actions[batch](run)` before that batch. Actions wait for what they need, so nothing rests on timing."""

    def __init__(self, monitor, actions):
        self.monitor, self.actions = monitor, actions

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx in self.actions:
            self.actions[batch_idx](self.monitor.run)


def once_recorded(steps, action):
    def act(run):
        wait_for(lambda: steps - 1 in run.history()["step"].tolist())
        action()

    return act


def train(root, actions, **options):
    monitor, module, plain = raygrad.GradientMonitor(), toy.Toy(), toy.Toy()
    trainer = toy.trainer(root, callbacks=[monitor, raygrad.WeightMonitor(), Script(monitor, actions)], **options)
    with toy.said() as messages:
        trainer.fit(module, toy.batches(BATCHES))
    toy.trainer(root).fit(plain, toy.batches(BATCHES))
    assert all(map(torch.equal, module.parameters(), plain.parameters()))
    return monitor, messages


def assert_warned_once(messages, cause, dropped):
    assert len(messages) == 2, messages
    assert cause in messages[0]
    assert messages[1] == f"raygrad dropped the figures of {dropped} steps."


@pytest.mark.parametrize("victim", ["ray::RootActor", "ray::NodeActor", "gcs_server", "relay_process"])
def test_a_killed_process_is_replaced_and_the_statistics_go_on(victim, tmp_path):
    def kill(run):
        wait_for(lambda: any(run.folder.glob("latest/gradients*")) and len(run.gradients().norm_history) == 10)
        its_relay = find("relay_process")
        find(victim).kill()
        if "Actor" not in victim:  # or the run may be over before the relay has noticed
            wait_for(lambda: not relay.processes.is_alive(its_relay))

    monitor, messages = train(tmp_path, {10: kill})
    assert len(monitor.run.history()) == len(monitor.run.gradients().norm_history) == BATCHES
    if "Actor" not in victim:
        assert_warned_once(messages, "the connection to Ray was lost", dropped=0)


def test_a_stopped_aggregator_costs_only_what_the_queue_cannot_hold(monkeypatch, tmp_path):
    monkeypatch.setattr(couriers, "_QUEUE_BYTES", 5 * (2000 + 150 * 9))
    monkeypatch.setattr(couriers, "_MOST_UNFINISHED", 0)
    monkeypatch.setattr(channel, "_STALL_SECONDS", 1)

    def stop():
        find("ray::RootActor").suspend()
        time.sleep(2)

    actions = {5: once_recorded(5, stop), 35: lambda run: find("ray::RootActor").resume()}
    monitor, messages = train(tmp_path, actions)
    steps = monitor.run.history()["step"].tolist()
    assert steps[:5] + steps[-5:] == [*range(5), *range(35, 40)]
    assert len(steps) <= 15
    assert_warned_once(messages, "do not answer", dropped=BATCHES - len(steps))


def test_a_slow_aggregator_loses_nothing(tmp_path):
    done = threading.Event()

    def throttle():
        root = find("ray::RootActor")
        while not done.wait(0.05):
            root.suspend()
            done.wait(0.5)
            root.resume()

    thread = threading.Thread(target=throttle)
    try:
        monitor, messages = train(tmp_path, {5: once_recorded(5, thread.start)})
    finally:
        done.set()
        thread.join()
    assert (len(monitor.run.history()), messages) == (BATCHES, [])


def test_an_aggregator_that_stays_stopped_holds_up_neither_checkpoints_nor_the_end(monkeypatch, tmp_path):
    monkeypatch.setattr(session, "_CLOSING_PATIENCE", 2)
    actions = {5: once_recorded(5, lambda: find("ray::RootActor").suspend())}
    monitor, messages = train(tmp_path, actions, enable_checkpointing=True)
    assert len(list(tmp_path.rglob("*.ckpt"))) == 1
    assert_warned_once(messages, "do not answer", dropped=35)
    assert len(monitor.run.history()) == 5


def test_figures_wait_in_memory_while_the_disk_is_full(tmp_path):
    def limit(size):
        find("ray::RootActor").rlimit(psutil.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def free(run):
        wait_for(lambda: said)
        assert len(run.history()) == 10
        limit(resource.RLIM_INFINITY)

    with toy.said() as said:
        monitor, messages = train(tmp_path, {10: once_recorded(10, lambda: limit(0)), 30: free})
    assert_warned_once(messages, "the run folder cannot be written", dropped=0)
    assert not list(monitor.run.folder.rglob(".*"))


def test_a_run_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "raygrad_runs").touch()
    monitor, [message] = train(tmp_path, {})
    assert "raygrad records nothing" in message
    with pytest.raises(raygrad.NotRecordedError):
        _ = monitor.run


def test_a_ray_that_cannot_start(monkeypatch, tmp_path):
    monkeypatch.setattr(relay.Relay, "_idle", {})
    monkeypatch.setattr(relay.sys, "executable", "false")
    _, messages = train(tmp_path, {})
    assert messages[1:] == [f"raygrad dropped the figures of {BATCHES} steps. Ray would not stay up: exit code 1"]
