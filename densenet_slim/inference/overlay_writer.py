"""Writes classify's Grad-CAM overlays into a directory that contains no other images."""

import collections
import os
import re
from collections.abc import Sequence

import numpy as np

from densenet_slim.data.images import decoding
from densenet_slim.inference import grad_cam
from densenet_slim.inference.image_files import Batch
from densenet_slim.inference.predictor import Predictor
from densenet_slim.utils import files, progress
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard, find_hashed_ancestor

_OVERLAY_NAME = re.compile(r"(?s)(.*)\.\d+\.png")


class OverlayWriter:
    """Writes <image's path>.<class id>.png for each present class, or else for the predicted one.

    Args:
        predictor: The model.
        directory: --grad_cam_dir.
        arguments: The files and directories that classify was given.
        paths: The images in `arguments`. An overlay's path starts below the directory that they share.
        class_name: --grad_cam_class.

    Raises:
        UserError: If `predictor` has no Grad-CAM, or `directory` is inside an input or the training data, or contains
            other images.
    """

    def __init__(
        self,
        predictor: Predictor,
        directory: str,
        arguments: Sequence[str],
        paths: Sequence[str],
        class_name: str | None,
    ) -> None:
        grad_cam.check_available(predictor)
        self._class_name = class_name
        grad_cam.select_classes(predictor, np.zeros((0, predictor.card.num_classes)), class_name)
        self._predictor, self._directory = predictor, files.make_absolute(directory)
        self._root = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
        locations = [(model.card.run or {}).get("source_location") for model in predictor.members or [predictor]]
        self._guard = OutputGuard("classify", [*arguments, *filter(None, [find_hashed_ancestor(directory, locations)])])
        self._guard.check_location(directory)
        existing = decoding.find_images([self._directory]) if os.path.isdir(self._directory) else []
        if foreign := next((path for path in existing if not _OVERLAY_NAME.fullmatch(path)), None):
            raise UserError(
                f"--grad_cam_dir={directory} contains the image {foreign}, and overlays among images would be read as "
                "data; choose a directory of their own"
            )
        self._guard.check(existing)
        self._earlier_paths = collections.defaultdict(list)
        for path in existing:
            self._earlier_paths[_OVERLAY_NAME.sub(r"\1", path)].append(path)
        self._written_paths: list[str] = []
        self._empty_count = 0

    def write_batch(self, batch: Batch) -> None:
        """Writes the overlays of `batch`, in place of its images' earlier ones, which may be for other classes."""
        assert batch.features is not None
        classes = grad_cam.select_classes(self._predictor, batch.logits, self._class_name)
        heat_maps = grad_cam.compute_heat_maps(self._predictor, batch.features, classes)
        for path, pixels, class_ids, image_maps in zip(batch.paths, batch.pixels, classes, heat_maps, strict=True):
            stem = os.path.join(self._directory, os.path.relpath(path, self._root))
            os.makedirs(os.path.dirname(stem), exist_ok=True)
            for earlier_path in self._earlier_paths.pop(stem, ()):
                os.remove(earlier_path)
            for class_id, heat_map in zip(class_ids, image_maps, strict=True):
                self._guard.check([output_path := f"{stem}.{class_id}.png"])
                grad_cam.draw_overlay(pixels, heat_map).save(output_path, compress_level=1)
                self._written_paths.append(output_path)
                self._empty_count += not heat_map.any()

    def close(self) -> None:
        """Records the overlays as classify's outputs."""
        self._guard.record(self._written_paths)
        if self._empty_count:
            progress.print_message(f"{self._empty_count:,} heat maps are empty: no region raises the class's score.")
