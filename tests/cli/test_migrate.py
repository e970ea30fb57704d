import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import raygrad
from raygrad.cli.main import main
from tests.callbacks import toy


class Asks(toy.Toy):
    """Runs each command on another thread in turn, and stops when all have returned."""

    def __init__(self, commands):
        super().__init__()
        self.commands = commands

    def on_train_start(self):
        pool = ThreadPoolExecutor(1)
        self.outcomes = [pool.submit(main, command) for command in self.commands]

    def on_train_batch_end(self, *_):
        time.sleep(0.02)
        self.trainer.should_stop = self.outcomes[-1].done()


def test_the_command_migrates_a_live_run_and_explains_a_refusal(tmp_path, capsys):
    migrate = ["migrate", str(tmp_path), "--to"]
    module = Asks([[*migrate, "loin"], [*migrate, "Lion", "--lr=3e-4", "--options.betas=[0.8, 0.9]"]])
    callback = raygrad.OptimizerMigration()
    trainer = toy.trainer(tmp_path, callbacks=[callback], max_epochs=-1)
    trainer.fit(module, toy.batches(50))

    with pytest.raises(SystemExit, match=r"training goes on as before.*lion"):
        module.outcomes[0].result()
    [optimizer] = trainer.optimizers
    group = optimizer.param_groups[0]
    assert (type(optimizer), group["lr"], tuple(group["betas"])) == (raygrad.Lion, 3e-4, (0.8, 0.9))
    assert str(callback.run.migrations()[-1]) in capsys.readouterr().out
    with pytest.raises(SystemExit, match="has ended"):
        main([*migrate, "sgd"])
