"""Upgrades a model card of format 1 or 2."""

import json
import os
import re
from typing import Any

from densenet_slim.data.settings import DataSettings
from densenet_slim.utils import files


def upgrade_card(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns the JSON `fields` of the checkpoint or export `source` in the current format."""
    upgraded: dict[str, Any] = {
        "intensity_range": None,
        "data_settings": {},
        "training_set": None,
        "has_class_names": True,
    } | fields
    if not (run := fields["run"]):
        return upgraded
    upgraded |= {key: run[key] for key in run.keys() & {"training_set", "cross_fitted_thresholds", "positive_class"}}
    settings, progress, metric = run["settings"], run["progress"], "auroc" if fields["multi_label"] else "accuracy"
    settings["selection_metric"] = metric
    settings.setdefault("split_version", 1)
    if rank := progress["best"]:
        progress["best_metrics"] = {"validation_loss": -rank[1], f"validation_{metric}": rank[0]}
    directory = os.path.dirname(source).removesuffix(os.sep + "best")
    step = int(match[0]) if (match := re.search(r"\d+$", source)) else 0
    has_fold_results = files.exists(os.path.join(os.path.dirname(directory), "cross_validation.json"))
    progress["is_finished"] = has_fold_results or progress["stopped_early"] or step == settings["total_steps"]
    return upgraded | {"data_settings": _read_data_flags(os.path.join(directory, "flags.txt"))}


def _read_data_flags(path: str) -> dict[str, Any]:
    """Returns the data settings in a run's flag file, which is the only place that format 2 has them."""
    text = files.read_bytes(path).decode(errors="replace") if files.exists(path) else ""
    values: dict[str, Any] = dict(re.findall(r"(?m)^--(\w+)=(.*)$", text))
    names = [field.name for field in DataSettings.list_fields() if field.name in values]
    values = {name: json.loads(values[name]) if values[name].startswith('"') else values[name] for name in names}
    return DataSettings(**values).encode_for_model(is_grouped=False)
