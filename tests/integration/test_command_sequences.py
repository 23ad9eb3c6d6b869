"""Random data flags, source edits and commands never score a trained-on image or group, and never lose a user's file.

The labels are arbitrary. A command may refuse with UserError. SEQUENCE_COUNT=500 runs more seeds than CI does.
"""

import collections
import dataclasses
import itertools
import os
import pathlib
import random
import shutil

import pytest

import densenet_slim
from densenet_slim.checkpoints import loading
from densenet_slim.utils import files
from tests.helpers.data import encode_image, write_file
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.exposure import compute_weights_digest, make_pixels, record_exposure, skip_tracing

RUN_FLAGS = {"model_name": "densenet_7_2", "batch_size": 8, "precision": "float32", "progressive_resizing": False}
# The flags that find each layout's patients. The readers detect those of the last two layouts without a flag.
GROUP_FLAGS = {
    "file_names": {"group_pattern": r"id(\d+)-"},
    "ward_column": {"group_column": "ward"},
    "patient_directories": {},
    "patient_column": {},
}
# Names that the commands write too.
USER_FILES = """run0/flags.txt run1/metrics.jsonl run1/checkpoint run0/eval_validation/scores.csv run2/out_of_fold.csv
results/metrics.json results/report.html records0/labels.txt records1/skipped.txt model0.onnx model1.onnx.labels.txt
manifest.csv"""


class Killed(BaseException):
    """Ends a command at an arbitrary point. It is no `Exception`, so that no handler of the product catches it."""


@dataclasses.dataclass
class Row:
    image_id: int
    label: int
    split: str
    filename: str


@dataclasses.dataclass(frozen=True)
class Exposure:
    """The images that weights trained on, and the group namespaces under which the training knew their patients."""

    image_ids: frozenset = frozenset()
    groups: frozenset = frozenset()  # (namespace, patient)


class Workspace:
    """A user's working directory, with the source in `source`, and the oracle's view of it."""

    def __init__(self, seed, monkeypatch):
        self.random = random.Random(seed)
        self.layout = self.random.choice(list(GROUP_FLAGS))
        self.is_table = self.layout.endswith("column")
        self.label_mode = self.random.choice([None, "multi", "regression", "ordinal"] if self.is_table else [None])
        self.namespace = self.random.choice(["", "", "north"])
        self.splits = self.random.choice([["train"], ["train"], ["train", "train", "test"], ["train", "validation"]])
        self.source, self.rows, self.patients, self.serials = "source", [], [], itertools.count()
        self.user_files, self.exposures, self.counts = {}, {}, collections.Counter()
        self.record_namespaces = {}  # of each converted directory; None where the conversion could not know patients
        self._namespace, self._scored, self._kill_countdown = None, [], 0
        for patient in range(12):
            for _ in range(self.random.randint(1, 2)):
                self.add_image(patient)
        self.write_source()
        record_exposure(monkeypatch, self._record_step, lambda *pair: self._scored.append(pair))
        replace_path = files.replace_path
        monkeypatch.setattr(files, "replace_path", lambda *paths: self._count_down() or replace_path(*paths))

    # The source

    def add_image(self, patient):
        self.patients.append(patient)
        self.add_row(len(self.patients) - 1)

    def add_row(self, image_id):
        """A table has each patient in one split. In directories the user may have divided a patient's images."""
        patient = self.patients[image_id]
        split = self.splits[patient % len(self.splits)]
        split = split if self.is_table or self.random.random() < 0.8 else self.random.choice(self.splits)
        prefix = {"file_names": f"id{patient}-", "patient_directories": f"patient{patient}/"}.get(self.layout, "")
        filename = f"{prefix}{next(self.serials)}.{self.random.choice(['png', 'png', 'bmp'])}"
        self.rows.append(Row(image_id, self.random.randrange(2), split, filename))

    def write_source(self):
        contents, has_splits = {}, len(self.splits) > 1
        table = [["path", "label", "ward" if self.layout == "ward_column" else "patient_id", *["split"] * has_splits]]
        for row in self.rows:
            directory = "images" if self.is_table else f"{f'{row.split}/' * has_splits}class{row.label}"
            path = f"{directory}/{row.filename}"
            contents[path] = encode_image(make_pixels(row.image_id), row.filename[-3:])
            table.append([path, row.label, self.patients[row.image_id], *[row.split] * has_splits])
        if self.is_table:
            contents["labels.csv"] = "".join(",".join(map(str, line)) + "\n" for line in table).encode()
        contents = {pathlib.Path(self.source, path): content for path, content in contents.items()}
        for path in [path for path in self.user_files if path.parts[0].startswith("source") and path not in contents]:
            del self.user_files[path]
            path.unlink()
            if not any(path.parent.iterdir()):
                os.removedirs(path.parent)
        for path, content in contents.items():
            self.write_user_file(path, content)

    def write_user_file(self, path, content):
        if self.user_files.get(path) != content:
            self.user_files[write_file(path, content)] = content

    def edit_source(self):
        edits = self.random.sample(["rescan", "admit", "delete", "relabel", "rename", "duplicate", "move"], 3)
        print("edit", edits)
        for edit in edits:
            for row in self.random.sample(self.rows, 3):
                if edit in ("rescan", "admit"):
                    self.add_image(self.patients[row.image_id] if edit == "rescan" else max(self.patients) + 1)
                if edit in ("rename", "duplicate"):
                    self.add_row(row.image_id)
                if edit in ("rename", "delete"):
                    self.rows.remove(row)
                row.label ^= edit == "relabel"
        self.random.shuffle(self.rows)
        self.source = f"source{next(self.serials)}" if "move" in edits else self.source
        self.write_source()

    # The commands

    def draw_source(self, flag_probability):
        """Returns the source's path, its flags, and the namespace of its patients or None if nothing shows them."""
        path = f"{self.source}/labels.csv" if self.is_table else self.source
        if self.random.random() >= flag_probability:
            return path, {}, None if GROUP_FLAGS[self.layout] else ""
        return path, GROUP_FLAGS[self.layout] | {"group_namespace": self.namespace or None}, self.namespace

    def draw_data(self, flag_probability):
        if self.record_namespaces and self.random.random() < 0.4:
            path = self.random.choice(sorted(self.record_namespaces))
            return {"dataset_dir": path}, self.record_namespaces[path]
        path, flags, namespace = self.draw_source(flag_probability)
        return {"dataset_dir": path, **flags}, namespace

    def draw_model(self, *patterns):
        paths = sorted(str(path) for pattern in patterns for path in pathlib.Path().glob(pattern))
        return self.random.choice(paths) if paths else "run0"

    def draw_run(self):
        has_model = [x for x in sorted(pathlib.Path().glob("run?")) if any(x.rglob("*.index"))] or ["run0"]
        directory = self.random.choice(has_model)
        return self.draw_model(*[str(directory)] * 3, f"{directory}/best", f"{directory}/fold?")

    def run_command(self, name, is_killed=False, **flags):
        """Returns the command's result, or None if it refused or was killed."""
        print(name, flags, "to be killed" * is_killed)
        self._kill_countdown = self.random.randint(1, 10 if name == "train_model" else 5) * is_killed  # steps, renames
        self._scored, result = [], None
        try:
            result = getattr(densenet_slim, name)(**flags)
            self.counts[name] += 1
        except densenet_slim.UserError as error:
            print("refused:", error)
            self.counts["refused"] += 1
        except Killed:
            self.counts["killed"] += 1
        self._kill_countdown = 0
        for path, content in self.user_files.items():
            assert path.is_file() and path.read_bytes() == content, f"{name} lost {path}"
        return result

    def convert(self, is_killed=False):
        source, flags, namespace = self.draw_source(0.8)
        output = self.random.choice(["records0", "records1", "records2", "manifest.csv"])
        flags |= {"manifest_file" if output.endswith(".csv") else "dataset_dir": output, "label_mode": self.label_mode}
        flags |= {"seed": self.random.randrange(3), "validation_fraction": self.random.choice([None, None, 0, 0.4])}
        if result := self.run_command("convert_dataset", is_killed, source=source, **flags):
            assert sum(result.split_counts.values()) == len(self.rows)
            if "dataset_dir" in flags:
                self.record_namespaces[output] = namespace

    def train(self, is_killed=False, checkpoint_path=None):
        flags, namespace = self.draw_data(0.5 if checkpoint_path else 0.8)
        flags |= self.random.choice(
            [{}, {"validation_fraction": 0.3}, {"validation_fraction": 0}, {}, {"num_folds": 2}]
        )
        unused = [f"run{index}" for index in range(4) if not os.path.exists(f"run{index}")]
        flags |= {"train_dir": self.random.choice([*unused[:1] * 4, "run0", "run1"]), "label_mode": self.label_mode}
        flags |= {"checkpoint_path": checkpoint_path, "max_number_of_steps": self.random.choice([1, 1, 6])}
        self._last_training = flags, namespace
        self.run_training(flags, namespace, is_killed)

    def run_training(self, flags, namespace, is_killed):
        self._namespace = namespace
        self.run_command("train_model", is_killed, **RUN_FLAGS, **flags)
        self.check_scored_images(namespace)

    def fine_tune(self):
        self.train(checkpoint_path=self.draw_run())

    def resume(self):
        """Repeats the last training command for more steps, on the source as it is now, and maybe without its flags."""
        flags, namespace = self._last_training
        if flags["dataset_dir"].startswith("source"):
            path, group_flags, namespace = self.draw_source(0.5)
            flags = {key: x for key, x in flags.items() if not key.startswith("group_")} | group_flags
            flags["dataset_dir"] = path
        self.run_training(flags | {"max_number_of_steps": flags["max_number_of_steps"] + 1}, namespace, False)

    def kill(self):
        command = self.random.choice([self.train, self.train, self.convert, self.export])
        command(is_killed=True)
        if command == self.train and self.random.random() < 0.6:
            self.resume()

    def export(self, is_killed=False):
        run, path = self.draw_run(), pathlib.Path(f"model{self.random.randrange(2)}.onnx")
        self.run_command("export_model", is_killed, checkpoint_path=run, output_file=path)
        if path.exists() and path not in self.user_files and path.read_bytes() not in self.exposures:
            checkpoints = map(loading.load_checkpoint, list(pathlib.Path(run).glob("fold?")) or [run])
            exposures = [self.exposures[compute_weights_digest(each.weights)] for each in checkpoints]
            self.exposures[path.read_bytes()] = Exposure(
                frozenset().union(*(x.image_ids for x in exposures)), frozenset().union(*(x.groups for x in exposures))
            )

    def copy(self):
        """Copies a run, its best/ or a fold; or an export with or without the files beside it, maybe over another."""
        source = pathlib.Path(self.draw_model("model?.onnx", "model?.onnx", self.draw_run()))
        print("copy", source)
        if source.is_dir() and not os.path.exists("run9"):
            shutil.copytree(source, "run9")
        elif source.is_file() and (target := f"model{self.random.randrange(3)}.onnx") != source.name:
            for path in pathlib.Path().glob(source.name + self.random.choice(["", "*"])):
                self.write_user_file(pathlib.Path(path.name.replace(source.name, target)), path.read_bytes())

    def write_notes(self):
        """Creates files under names that commands write, and edits one output."""
        for path in map(pathlib.Path, self.random.sample(USER_FILES.split(), 2)):
            if not path.exists():
                print("create", path)
                self.write_user_file(path, b"notes\n")
        if (path := pathlib.Path(self.draw_model("**/scores.csv", "*.labels.txt", "manifest.csv"))).is_file():
            self.write_user_file(path, path.read_bytes() + b"notes\n")

    def evaluate(self):
        flags, namespace = self.draw_data(0.3)
        model = self.draw_model("model?.onnx", self.draw_run())
        flags["dataset_split_name"] = self.random.choice([None, None, "all", "validation"])
        flags |= {"eval_dir": self.random.choice([None, None, "results"]), "report": False}
        result = self.run_command("evaluate_model", checkpoint_path=model, **flags)
        if (
            result and not result.metrics["overlap_checked"]
        ):  # The user asked for all images, and the export has no list.
            assert model.endswith(".onnx") and not os.path.exists(f"{model}.trained_on")
            assert flags["dataset_split_name"] == "all"
            self.counts["unchecked"] += 1
        else:
            assert self._scored or not result
            self.check_scored_images(namespace)

    # The oracle

    def _count_down(self):
        self._kill_countdown -= 1
        if self._kill_countdown == 0:
            raise Killed

    def _record_step(self, digest_before, digest_after, image_ids):
        """A run knows the patients if its command shows them, or if the run of its earlier weights knew them."""
        earlier = self.exposures.get(digest_before, Exposure())
        namespaces = {name for name, _ in earlier.groups} if not self._namespace else set()
        namespaces = namespaces or ({self._namespace} - {None})
        groups = itertools.product(namespaces, (self.patients[image_id] for image_id in image_ids))
        self.exposures[digest_after] = Exposure(earlier.image_ids | image_ids, earlier.groups.union(groups))
        self._count_down()

    def check_scored_images(self, namespace):
        """A patient is unrelated to the model's only where the user gave the data a namespace that the model lacks."""
        for model, image_ids in self._scored:
            exposure = self.exposures[pathlib.Path(model).read_bytes() if model.endswith(".onnx") else model]
            assert not image_ids & exposure.image_ids
            trained_patients = {patient for name, patient in exposure.groups if not namespace or name == namespace}
            assert not {self.patients[image_id] for image_id in image_ids} & trained_patients
            self.counts["scored images"] += len(image_ids)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEQUENCE_COUNT", 3))))
def test_no_sequence_scores_trained_data_or_loses_a_file(seed, monkeypatch, record_property):
    skip_tracing(monkeypatch)
    workspace = Workspace(seed, monkeypatch)
    names = ["convert", "edit_source", "train", "fine_tune", "resume", "kill", "kill", "export", "export", "copy"]
    names += ["copy", "write_notes", "write_notes", "evaluate"]
    first_names = workspace.random.choice([["train"], ["convert", "train"]])
    for name in [*first_names, *workspace.random.choices(names, k=5), "evaluate", "edit_source", "evaluate"]:
        getattr(workspace, name)()
    record_property("counts", dict(workspace.counts))


@pytest.mark.slow
def test_the_oracle_detects_a_leak_after_real_training_steps(monkeypatch):
    workspace = Workspace(0, monkeypatch)
    path, flags, namespace = workspace.draw_source(1)
    flags |= {"train_dir": "run0", "label_mode": workspace.label_mode, "max_number_of_steps": 4}
    flags |= {"dataset_dir": path, "validation_fraction": 0, "optimizer": "sgd", "augment": False}
    workspace.run_training(flags, namespace, is_killed=False)
    skip_tracing(monkeypatch)
    for patient in range(14):
        workspace.add_image(patient)
    workspace.write_source()
    flags = {"checkpoint_path": "run0", "dataset_dir": workspace.draw_source(0)[0], "report": False}
    assert workspace.run_command("evaluate_model", dataset_split_name="all", **flags)
    workspace.check_scored_images(None)
    assert workspace.run_command("evaluate_model", dataset_split_name="train", **flags)
    with pytest.raises(AssertionError):
        workspace.check_scored_images(None)
