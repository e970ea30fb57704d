"""The report: one HTML file with all its data, styles and scripts inside."""

import base64
import gzip
import math
import time
from pathlib import Path

import numpy as np
from plotly.offline import get_plotlyjs

from raygrad.errors import ConfigurationError
from raygrad.report import curves, distributions, flight, heat, rendering
from raygrad.report.source import Source
from raygrad.report.status import summarize
from raygrad.store import files

_MOST_INCIDENTS = 100


def write(source: Source, path: Path) -> Path:
    # A slip in the path must not replace a checkpoint or a table.
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigurationError(f"The report cannot be written to {path}: give a file name that ends in .html.")
    content = _render(source).encode()
    try:
        files.write_bytes(path, content)
    except OSError as error:
        raise ConfigurationError(
            f"The report cannot be written to {path}: {error.strerror}. Give another path, as with --output."
        ) from error
    return path


def _render(source: Source) -> str:
    status, incidents = summarize(source), source.incidents
    # First the one that the verdict is about.
    gravest = sorted(
        range(len(incidents)),
        key=lambda index: (incidents[index].first is not status.verdict.alert, incidents[index].gravity),
    )[:_MOST_INCIDENTS]
    anchors = {index: f"incident-{index + 1}" for index in gravest}
    alerts = {anchor: incidents[index].first for index, anchor in anchors.items()}
    ranks, own_norms = heat.ranks(source, np.concatenate([[], *map(flight.steps_around, alerts.values())]))
    steps = source.steps["step"]
    data = {
        "span": [steps[0], steps[-1]] if len(steps) else None,
        "curves": curves.charts(source),
        "marks": curves.marks(source, anchors),
        "nonfinite": curves.nonfinite_stretches(source),
        "layers": heat.layers(source),
        "ranks": ranks if ranks and len(ranks["labels"]) > 1 else None,
        "histograms": distributions.histograms(source, [layer.name for layer in status.layers]),
        "flights": {
            anchor: {
                "step": alert.step,
                "rank": alert.rank,
                "peers": flight.among_peers(source, alert, own_norms),
                "parameters": flight.parameters(source, alert),
            }
            for anchor, alert in alerts.items()
        },
    }
    return rendering.render(
        "page.html",
        status=status,
        data=data,
        incidents=[(anchor, incidents[index]) for index, anchor in anchors.items()],
        incident_count=len(incidents),
        values=sum(math.prod(shape) for shape in source.manifest.shapes.values()),
        tensors=len(source.parameters),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        plotly=base64.b64encode(gzip.compress(get_plotlyjs().encode(), compresslevel=3)).decode(),
    )
