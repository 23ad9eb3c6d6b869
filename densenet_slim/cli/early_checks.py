"""Reports a mistyped model or path before TensorFlow is imported. The checks themselves are the library's."""

from densenet_slim.checkpoints import loading, storage
from densenet_slim.checkpoints.importers import resolver
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data import store_factory
from densenet_slim.training.config.options import TrainOptions
from densenet_slim.transforms import preset_names
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError


def check_model(path: str | None, options: LoadOptions) -> None:
    """Raises UserError if `path` is not None and has no model, or if a name in `options` is unknown."""
    location = None if path is None else resolver.resolve_path(path)
    try:
        if options.model_name:
            loading.resolve_spec(options.model_name)
        if options.preprocessing_name not in (None, "", options.model_name):
            preset_names.resolve_preset_name(options.preprocessing_name or "")
    except UserError:
        if not location:
            raise
        if not location.is_export and location.kind != "folds":  # The model card can define the name.
            loading.load_weights(location.path, options)


def check_training_inputs(options: TrainOptions) -> None:
    """Checks the paths and names of train. A resumed run's card gives its network and its data settings."""
    train_dir = files.make_absolute(options.train_dir)
    is_resumed = storage.list_checkpoints(train_dir) or resolver.list_fold_directories(train_dir)
    if not is_resumed:
        preprocessing_name = None if options.checkpoint_path else options.preprocessing_name
        check_model(
            options.checkpoint_path or None,
            LoadOptions(model_name=options.model_name, preprocessing_name=preprocessing_name),
        )
    store_factory.check_location(options, options.dataset_split_name.split("+"))
    if not is_resumed:
        store_factory.check_source_flags(options)
