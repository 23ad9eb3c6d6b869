"""Selects a run's preprocessing: the evaluation transform for its model card, and the augmentation."""

import contextlib
import dataclasses

from densenet_slim.checkpoints.model_card import ModelCard
from densenet_slim.nets.specs import DenseNetSpec, NetworkSpec
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.training.config.recipes import Recipe
from densenet_slim.training.inputs.examples import JoinedSplits
from densenet_slim.transforms import presets
from densenet_slim.transforms.augmentation import Augmentation
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize

_MAX_UPSCALE_FACTOR = 4  # of small images, for a network that was made for large ones
_MAX_SMALL_NETWORK_SIDE = 128  # its first block runs at full resolution


def select_preprocessing(
    options: TrainOptions,
    records: JoinedSplits,
    recipe: str,
    spec: NetworkSpec,
    source_card: ModelCard | None,
    resuming: bool,
) -> tuple[Transform, Augmentation]:
    """Returns the transform and the augmentation for the recipe named `recipe`.

    Unless --preprocessing_name is set, `source_card`'s normalization is kept, and its whole transform if `resuming`.
    """
    native_size = max(records.image_size or (0,))
    channels = 1 if options.use_grayscale else 3 if recipe == "slim" else records.channels
    size: ImageSize
    if not isinstance(spec, DenseNetSpec) or recipe == "slim" or (recipe == "paper" and spec.stem != "small"):
        size = spec.default_image_size
    elif spec.stem == "small":
        size = min(native_size, _MAX_SMALL_NETWORK_SIDE) or spec.default_image_size
    else:
        size = min(spec.default_image_size, max(64, _MAX_UPSCALE_FACTOR * (native_size or spec.default_image_size)))
    if source_card and (resuming or source_card.run or recipe == "slim"):
        size = source_card.transform.size
    size = options.train_image_size or size
    transform, augmentation = _select_preset(options, records, recipe, spec, size, channels)
    if options.preprocessing_name in (None, spec.name) and recipe in ("fast", "finetune"):
        transform, _ = presets.get_preset("densenet_paper_imagenet", size, channels)
        if "imagenet" not in records.first_split.name:  # a center crop could discard the relevant region
            transform = dataclasses.replace(transform, geometry="stretch", crop_fraction=1)
        crops = Augmentation(flip=True, min_area=0.35 if recipe == "fast" else 0.6)
        augmentation = Augmentation(flip=True, shift=1 / 16) if 0 < native_size <= 64 else crops
    if source_card:
        transform = _merge_source_transform(transform, source_card, options, keep_geometry=resuming or recipe == "slim")
    is_padded = source_card and source_card.transform.geometry == "pad" and not options.preprocessing_name
    if geometry := options.geometry or ("pad" if is_padded else None):
        transform = _set_geometry(transform, geometry)
    if transform.geometry == "pad" and augmentation.short_sides:  # whose crops have the input's aspect ratio
        augmentation = Augmentation(flip=augmentation.flip, min_area=0.35)
    return transform, augmentation


def _set_geometry(transform: Transform, geometry: str) -> Transform:
    if geometry == transform.geometry:
        return transform
    crop_fraction = Transform.crop_fraction if geometry == "resize_crop" else 1
    return dataclasses.replace(transform, geometry=geometry, crop_fraction=crop_fraction, short_side=None)  # type: ignore[arg-type]


def _select_preset(
    options: TrainOptions, records: JoinedSplits, recipe: str, spec: NetworkSpec, size: ImageSize, channels: int
) -> tuple[Transform, Augmentation]:
    """Returns --preprocessing_name's preset, else the model name's, else the paper's for the network's input size."""
    if options.preprocessing_name not in (None, spec.name):
        return presets.get_preset(options.preprocessing_name or "", size, channels)
    if options.preprocessing_name or recipe != "paper":
        with contextlib.suppress(UserError):  # a network in nets_factory need not have a preset
            return presets.get_preset(spec.name, size, channels)
    small_preset = "densenet_paper_svhn" if "svhn" in records.first_split.name else "densenet_paper_cifar"
    name = small_preset if spec.default_image_size <= 64 else "densenet_paper_imagenet"
    return presets.get_preset(name, size, channels)


def _merge_source_transform(
    transform: Transform, source_card: ModelCard, options: TrainOptions, keep_geometry: bool
) -> Transform:
    source = source_card.transform
    is_gray = source.network_channels == 1 or (transform.channels == 1 and not source.per_image)
    if options.preprocessing_name not in (None, source_card.spec.name):
        merged, _ = presets.get_preset(options.preprocessing_name or "", None, source.network_channels)
    elif keep_geometry:
        merged = source
    else:
        merged = dataclasses.replace(transform, mean=source.mean, std=source.std, per_image=source.per_image)
    return dataclasses.replace(merged, size=transform.size, channels=1 if is_gray else 3)


def adjust_augmentation(
    augmentation: Augmentation, recipe: Recipe, records: JoinedSplits, epochs: float
) -> Augmentation:
    """Applies the recipe's switches to `augmentation`. `fast` adds random erasing if `epochs` exceeds 12."""
    if not recipe.augment:
        augmentation = Augmentation()
    elif recipe.name == "fast" and epochs > 12:
        augmentation = dataclasses.replace(augmentation, erase=min(0.4, epochs / 60))
    if (jitter := recipe.color_jitter) is not None:
        colors = {"brightness": jitter, "contrast": jitter, "saturation": jitter, "brightness_shift": 0, "lighting": 0}
        augmentation = dataclasses.replace(augmentation, **colors)
    if recipe.min_crop_area is not None:
        augmentation = dataclasses.replace(augmentation, min_area=recipe.min_crop_area, short_sides=None, shift=0)
    return dataclasses.replace(
        augmentation,
        vertical_flip=recipe.vertical_flip,
        rotation_degrees=recipe.rotation_degrees,
        flip=augmentation.flip and recipe.flip and records.first_split.flip,
        mixup=recipe.mixup,
        cutmix=recipe.cutmix,
        rand_augment=recipe.rand_augment,
    )
