"""The options for loading a model, shared by eval, export and classify. Imports no TensorFlow."""

import dataclasses

from densenet_slim.transforms.image_size import ImageSize


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """Slim's model flags. None selects the model card's value."""

    model_name: str | None = None  # must agree with the weights
    preprocessing_name: str | None = None  # must agree with the card, if the weights have one
    image_size: ImageSize | None = None
    use_grayscale: bool = False
    moving_average_decay: float | None = None  # None: averaged weights where kept; 0: never; else: required
    backend: str = "auto"  # for running the model, not for reading it
