import re
import runpy

from tests.programs import REPOSITORY


def test_the_plain_loop_example_switches_twice_and_its_loss_keeps_falling(capsys):
    runpy.run_path(str(REPOSITORY / "examples" / "migrate_plain_loop.py"), run_name="__main__")
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]
    assert output.count("committed") == 2
    assert len(losses) == 6 and losses == sorted(losses, reverse=True)
