"""The options of eval and compare. Imports no TensorFlow."""

import dataclasses

from densenet_slim.checkpoints.options import CHECKPOINT_HELP, ModelSettings
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.inference.options import HARDWARE, ComputeSettings, PredictOptions
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.image_size import ImageSize
from densenet_slim.utils.settings import COMMON, Path, Settings, define, define_ignored, define_unsupported

ALL_SPLITS = "all"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalOptions(ComputeSettings, ModelSettings, DatasetOptions):
    checkpoint_path: Path = define("/tmp/tfmodel/", CHECKPOINT_HELP, group=COMMON)
    dataset_split_name: str | None = define(
        None, f"A split, or '{ALL_SPLITS}'. Default: all of unsplit data, else test or validation.", group=COMMON
    )
    eval_dir: Path | None = define(
        None, "The output directory. Default: eval_<split> in the training directory.", group=COMMON
    )
    positive_class: str | None = define(None, "Of two classes, the one to detect. Default: the run's.", group=COMMON)
    subgroup_columns: list[str] | None = define(None, "Columns of the table to break the scores down by, as site,sex.")
    subgroup_table: Path | None = define(None, "The CSV with those columns, unless it is --dataset_dir.")
    assume_unseen_data: bool = define(False, "Score although the list of the model's training images is missing.")
    report: bool = define(True, "Write report.html.")
    follow: bool = define(False, "Keep watching the training directory, and evaluate each new checkpoint.")
    follow_timeout_secs: float | None = define(None, "With --follow: stop after this long without a new checkpoint.", 0)
    max_num_batches: int | None = define(None, "Stop after this many batches. No image is ever counted twice.", 1)
    eval_image_size: ImageSize | None = define(None, "The input's side, or HEIGHTxWIDTH, if not the trained one.")
    batch_size: int = define(100, "Images per batch.", 1, group=HARDWARE)
    num_preprocessing_threads: int | None = define(
        None, "Images decoded at once. Default: one per core.", 1, group=HARDWARE
    )

    data_format: str = define_ignored("NHWC", ("NHWC", "NCHW"))
    master: str = define_unsupported("", "eval runs in this process; start it on the machine that you want to use")
    quantize: bool = define_unsupported(False, "export with --format=tflite --int8, and pass that as --checkpoint_path")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.subgroup_table and not self.subgroup_columns:
            raise UserError("--subgroup_table needs --subgroup_columns")
        if self.follow_timeout_secs is not None and not self.follow:
            raise UserError("--follow_timeout_secs needs --follow")

    @property
    def predict_options(self) -> PredictOptions:
        return self.extract(PredictOptions, image_size=self.eval_image_size)


@dataclasses.dataclass(frozen=True)
class CompareOptions(Settings):
    paths: list[str] | None = define(
        None, "Eval directories or runs, baseline first. The command takes them as arguments."
    )
    compare_dir: Path = define("comparison", "The directory for comparison.html and comparison.json.", group=COMMON)


def create_entry_error(path: str) -> UserError:
    """Returns the error for an argument of compare that is neither an eval directory nor a run."""
    return UserError(f"{path} is neither an eval directory, with metrics.json, nor a run's directory")
