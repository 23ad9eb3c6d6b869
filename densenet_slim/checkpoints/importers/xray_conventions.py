"""The input scale, class names and thresholds of torchxrayvision, whose tensors have torchvision's names."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from densenet_slim import tasks
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.transforms.transform import IMAGENET_MEAN
from densenet_slim.utils.errors import UserError

_CLASS_NAMES = """Atelectasis,Consolidation,Infiltration,Pneumothorax,Edema,Emphysema,Fibrosis,Effusion,Pneumonia,\
Pleural_Thickening,Cardiomegaly,Nodule,Mass,Hernia,Lung Lesion,Fracture,Lung Opacity,Enlarged Cardiomediastinum"""
_FILE_SUFFIX = "-densenet121-d121-tw-lr001-rot45-tr15-sc15-seed0-best.pt"
_TRAINED_OUTPUTS = {  # by the start of a published file's name
    "nih-pc-chex-mimic_ch-google-openi-kaggle": range(18),
    "nih": range(14),
    "pc": (*range(14), 15),
    "kaggle": (8, 16),
} | dict.fromkeys(("chex", "mimic_nb", "mimic_ch"), (0, 1, 3, 4, 7, 8, 10, 14, 15, 16, 17))


def apply_xray_conventions(
    checkpoint: LoadedCheckpoint, tensors: Mapping[str, Any], attributes: Mapping[str, Any]
) -> LoadedCheckpoint:
    """Returns `checkpoint`, changed if it is torchxrayvision's: by its class, its thresholds or its default shape.

    Its untrained outputs are dropped. `tensors` and `attributes` are those of `state_dict.import_state_dict`.
    """
    card, default_names = checkpoint.card, _CLASS_NAMES.split(",")
    thresholds = next((x for name, x in tensors.items() if name.endswith("op_threshs")), None)
    published = _TRAINED_OUTPUTS.get(os.path.basename(checkpoint.source).removesuffix(_FILE_SUFFIX))
    class_key = next((name for name, x in attributes.items() if x == "torchxrayvision.models.DenseNet"), None)
    has_default_shape = card.transform.mean == IMAGENET_MEAN[:1] and card.num_classes == len(default_names)
    if not (has_default_shape or class_key or thresholds is not None):
        return checkpoint
    channels = card.transform.channels  # pixels of 0..255 become -1024..1024
    transform = dataclasses.replace(
        card.transform,
        crop_fraction=1,
        interpolation="bilinear",
        mean=(127.5,) * channels,
        std=(255 / 2048,) * channels,
    )
    scope, outputs = (class_key or "").removesuffix("__class__"), range(card.num_classes)
    names = [attributes.get(f"{scope}targets/{x}", attributes.get(f"{scope}pathologies/{x}")) for x in outputs]
    if None in names and has_default_shape:
        names = [name if index in (published or outputs) else "" for index, name in enumerate(default_names)]
    has_names = None not in names
    names = list(map(str, names if has_names else outputs))
    values = np.asarray(thresholds) if getattr(thresholds, "shape", None) == (len(outputs),) else None
    kept = [index for index in outputs if names[index] and (values is None or not np.isnan(values[index]))]
    if values is not None and not all(0 < values[index] < 1 for index in kept):
        raise UserError(f"{checkpoint.source} has op_threshs outside 0..1")
    is_sigmoid = values is not None or bool(
        attributes.get(f"{scope}apply_sigmoid") or published or (class_key and has_names)
    )
    fields = {} if values is None else {"thresholds": tuple(float(values[index]) for index in kept)}
    task = tasks.create_task([names[index] for index in kept], "multi" if is_sigmoid else card.task.name, **fields)
    dropped = f", without its {len(outputs) - len(kept)} untrained outputs" * (len(kept) < len(outputs))
    return dataclasses.replace(
        checkpoint,
        card=dataclasses.replace(card, transform=transform, task=task, has_class_names=has_names),
        weights={name: x.take(kept, -1) if "/logits/" in name else x for name, x in checkpoint.weights.items()},
        declares_task=checkpoint.declares_task or is_sigmoid,
        notes=(*checkpoint.notes, f"Reading {checkpoint.source} as a torchxrayvision model{dropped}."),
    )
