"""The options of eval and compare. Imports no TensorFlow."""

import dataclasses

from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.data.options import SourceOptions
from densenet_slim.inference.options import check_checkpoint_path, check_minimums
from densenet_slim.utils.errors import UserError

ALL_SPLITS = "all"


@dataclasses.dataclass(frozen=True)
class EvalOptions:
    """The flags of eval_image_classifier.py."""

    checkpoint_path: str
    dataset_dir: str | None = None
    dataset_name: str | None = None
    dataset_split_name: str | None = None
    eval_dir: str | None = None
    batch_size: int = 100
    max_num_batches: int | None = None
    labels_offset: int = 0
    num_preprocessing_threads: int | None = None
    precision: str = "float32"
    report: bool = True
    follow: bool = False
    follow_timeout_secs: float | None = None
    positive_class: str | None = None
    subgroup_columns: list[str] | None = None
    subgroup_table: str | None = None
    load: LoadOptions = LoadOptions()
    source: SourceOptions = SourceOptions()

    def __post_init__(self) -> None:
        check_checkpoint_path(self.checkpoint_path)
        check_minimums(self, batch_size=1, max_num_batches=1, num_preprocessing_threads=1, labels_offset=0)
        check_minimums(self, follow_timeout_secs=0)
        if self.subgroup_table and not self.subgroup_columns:
            raise UserError("--subgroup_table needs --subgroup_columns")
        if self.follow_timeout_secs is not None and not self.follow:
            raise UserError("--follow_timeout_secs needs --follow")


@dataclasses.dataclass(frozen=True)
class CompareOptions:
    """The arguments of densenet-slim compare. The first of `paths` is the baseline."""

    paths: tuple[str, ...]
    compare_dir: str = "comparison"

    def __post_init__(self) -> None:
        if len(self.paths) < 2:
            raise UserError(f"compare needs at least two eval directories or runs, not {len(self.paths)}")


def create_entry_error(path: str) -> UserError:
    """Returns the error for an argument of compare that is neither an eval directory nor a run."""
    return UserError(f"{path} is neither an eval directory, with metrics.json, nor a run's directory")
