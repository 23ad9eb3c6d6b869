"""Reports a mistyped model or path before TensorFlow is imported. The checks themselves are the library's."""

from densenet_slim.checkpoints import loading, storage
from densenet_slim.checkpoints.importers.timm_weights import HUB_PREFIX
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.inference import ensemble, runtimes
from densenet_slim.transforms import preset_names
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError


def check_names(options: LoadOptions) -> None:
    """Raises UserError for an unknown --model_name or --preprocessing_name of a network without weights."""
    if options.model_name:
        loading.resolve_spec(options.model_name)
    if options.preprocessing_name not in (None, "", options.model_name):
        preset_names.resolve_preset_name(options.preprocessing_name or "")


def check_weights(path: str, options: LoadOptions) -> None:
    """Raises `loading.load_weights`'s UserError if `path` has no weights, or a name in `options` is unknown.

    It loads the weights only in those cases, since their card can define a name. Exports and folds are not checked.
    """
    if files.is_remote(path) or runtimes.detect_format(path) or ensemble.list_fold_directories(path):
        return
    if not (_has_weights(path) and _has_known_names(options)):
        loading.load_weights(path, options)


def _has_weights(path: str) -> bool:
    local_path = files.make_absolute(path)
    if files.is_directory(local_path):
        return bool(storage.list_checkpoints(local_path))
    return path.startswith(HUB_PREFIX) or files.exists(local_path) or files.exists(f"{local_path}.index")


def _has_known_names(options: LoadOptions) -> bool:
    try:
        check_names(options)
    except UserError:
        return False
    return True
