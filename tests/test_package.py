"""What importing costs, and that an installed raygrad works away from the checkout."""

import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from packaging.requirements import Requirement

import raygrad
from tests import programs
from tests.programs import REPOSITORY

HEAVY = {"torch", "ray", "lightning", "pytorch_lightning", "numba"}


def imported_by(code):
    """Also checks that the code starts no process."""
    report = "import psutil, sys; assert not psutil.Process().children(); print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", f"{code}\n{report}"], capture_output=True, text=True, check=True)
    return HEAVY & set(output.stdout.split())


def test_the_values_run_and_the_command_import_nothing_heavy():
    names = "Alert, GradientStatistics, MigrationReport, OptimizerKind, Run, WeightStats, launch"
    code = f"from raygrad import {names}\nimport raygrad.cli.main, raygrad.aggregation.root, threading"
    assert imported_by(code + "\nassert threading.active_count() == 1") == set()


def test_measuring_stepping_and_migrating_need_neither_ray_nor_lightning():
    code = """
import raygrad, torch
weight = torch.nn.Parameter(torch.ones(4, 4))
optimizer = raygrad.DistributedAdam([weight])
weight.square().sum().backward()
optimizer.step()
raygrad.migrate(optimizer, "lion")[0].step()
assert raygrad.measure({"weight": weight})["weight"].max < 1
"""
    assert imported_by(code) == {"torch", "numba"}


def test_every_public_name_resolves():
    assert all(getattr(raygrad, name).__doc__ for name in raygrad.__all__)


def test_the_declared_range_admits_torch_2_11():
    requirements = map(
        Requirement, tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert next(one for one in requirements if one.name == "torch").specifier.contains("2.11.0")


def install(source, folder):
    """Into a new environment that borrows this one's other packages. Returns its raygrad command."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env/bin/python"
    [site] = folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *offline, source], check=True, cwd=folder)
    locate = ["env", "-u", "PYTHONPATH", python, "-c", "import raygrad; print(raygrad.__file__)"]
    where = subprocess.check_output(locate, cwd=folder, text=True)
    assert where.startswith(str(site))
    return folder / "env/bin/raygrad"


def check_demo(output, folder, steps):
    run = raygrad.Run.open(folder)
    [report] = run.migrations()
    assert (report.status, report.to_kind, report.step, report.ranks) == ("committed", "lion", steps // 2, 2)
    assert output.count(str(report)) == 1
    assert output.endswith(f"Run folder: {run.folder}\nReport: {run.folder / 'report.html'}\n")
    assert (run.folder / "report.html").stat().st_size
    acted = [each for each in run.alerts() if each.kind in ("nonfinite", "rank_dropped", "skipped")]
    fault = (steps // 4, 1, "blocks.2.attn.qkv.weight")
    assert [(each.kind, each.step, each.rank, each.parameter) for each in acted] == [
        ("nonfinite", *fault),
        ("rank_dropped", *fault),
    ]
    assert all(part in output for part in (f"{steps}/{steps}", "blocks.2", "Ranks", "RECOVERED"))
    assert "pid=" not in output, "Ray's own chatter"
    loss = run.history()["loss"].rolling(10).mean()
    assert loss[9] > loss[steps // 2 - 1] > loss[steps - 1]
    assert all(len(run.gradients(name, rank=0).norm_history) == steps for name in run.parameters)


@programs.needs_namespaces
def test_a_wheel_runs_the_demo_and_stays_on_loopback(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    command = install(next(tmp_path.glob("*.whl")), tmp_path)
    variables = {"GLOO_SOCKET_IFNAME": "eth0", "PYTHONPATH": str(programs.SITE)}
    output, outside = programs.run_traced(command, "demo", "--steps=80", cwd=tmp_path, **variables)
    assert outside == set()
    check_demo(output, tmp_path, 80)


@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="not a git checkout")
def test_an_install_from_git_has_every_file_and_its_command(tmp_path):
    command = install(f"git+{REPOSITORY.as_uri()}", tmp_path)
    [site] = tmp_path.glob("env/lib/*/site-packages")
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "raygrad"]
    committed = subprocess.check_output(listing, cwd=REPOSITORY, text=True).split()
    assert committed and all((site / name).is_file() for name in committed)
    assert "demo" in programs.run("env", "-u", "PYTHONPATH", command, "--help", cwd=tmp_path)
