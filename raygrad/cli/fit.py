"""raygrad fit."""

import sys
from functools import partial

from raygrad.cluster import processes
from raygrad.launching import launch


def fit(arguments: list[str]) -> None:
    """Train on Ray from a LightningCLI config with a `launch:` section.

    Args:
        arguments: Config files, then overrides such as --trainer.max_steps=100.
    """
    with processes.importing():
        from raygrad.cli import fit_config  # Lightning is slow to import, and other commands need none

    job = fit_config.read(arguments)
    del sys.argv[2:]  # workers get it, loggers upload it, and --launch.env may hold secrets
    result = launch(partial(job.script.fit, job.config), config=job.text, **job.launch)
    if result.run:
        print(f"Run folder: {result.run.folder}\nCheckpoint: {result.checkpoint}")
