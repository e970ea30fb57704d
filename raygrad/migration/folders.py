"""Looking into a checkpoint that torch.distributed.checkpoint wrote, without loading its tensors."""

import warnings
from pathlib import Path
from typing import Any

import torch


def outline_optimizers(folder: Path) -> list[dict[str, Any]]:
    """The state dict of each of Lightning's `optimizer_N`: its groups, and the keys of its state."""
    import torch.distributed.checkpoint as dcp

    metadata = dcp.FileSystemReader(folder).read_metadata()
    paths = {key: path for key, path in metadata.planner_data.items() if str(path[0]).startswith("optimizer_")}
    values: dict[str, Any] = {}
    for key, path in paths.items():
        if path[1] == "param_groups":
            stored = metadata.state_dict_metadata[key]
            values[key] = torch.empty(stored.size) if isinstance(stored, dcp.TensorStorageMetadata) else None
    with warnings.catch_warnings(action="ignore"):  # that this load is not distributed
        dcp.load(values, checkpoint_id=folder, no_dist=True)
    outlines: dict[int, dict[str, Any]] = {}
    for key, (name, part, member, field, *within) in paths.items():
        outline = outlines.setdefault(int(name.rpartition("_")[2]), {"state": {}, "param_groups": {}})
        fields = outline[part].setdefault(member, {})
        fields[field] = (*fields.get(field, ()), values[key]) if within else values.get(key, True)
    return [
        outline | {"param_groups": [group for _, group in sorted(outline["param_groups"].items())]}
        for _, outline in sorted(outlines.items())
    ]
