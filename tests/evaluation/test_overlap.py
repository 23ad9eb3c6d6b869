"""Eval scores every image that the run has not seen, and none that it trained on."""

import csv
import os
import pathlib
import shutil
import tempfile

import numpy as np
import pytest

import densenet_slim
from densenet_slim.checkpoints.migration.splits import assign_row_splits
from densenet_slim.data import catalog, factory
from densenet_slim.data.conversion import converter
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources.source_factory import read_user_manifest
from densenet_slim.evaluation.options import EvalOptions
from densenet_slim.evaluation.selection import Selector
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor
from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.evaluation import (
    make_image,
    make_model,
    make_run_fields,
    read_csv,
    save_checkpoint,
    save_image,
    save_run,
)


def write_images(directory, seeds):
    for seed in seeds:
        save_image(pathlib.Path(directory, "ab"[seed % 2], f"{seed}.png"), make_image(seed))


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def list_seeds(paths):
    return {int(pathlib.Path(path).stem) for path in paths}


def run_eval(dataset_dir, checkpoint_path="run", **flags):
    """Returns the result, and the seeds of the images that were scored."""
    result = densenet_slim.evaluate_model(
        checkpoint_path=checkpoint_path, dataset_dir=dataset_dir, report=False, **flags
    )
    return result, list_seeds(row["path"] for row in read_csv(f"{result.eval_dir}/scores.csv"))


@pytest.fixture
def trained_seeds():
    """A run on the directory `photos`, which has the seeds 0 to 39."""
    write_images("photos", range(40))
    train = factory.get_dataset(None, "train", "photos")
    save_run(make_model("ab"), "run", train)
    return list_seeds(train.list_filenames())


def test_an_edited_and_moved_source_is_scored_on_all_unseen_images(trained_seeds):
    first, second, *_ = sorted(trained_seeds)
    os.remove(f"photos/{'ab'[first % 2]}/{first}.png")
    os.rename(f"photos/{'ab'[second % 2]}/{second}.png", f"photos/{'ba'[second % 2]}/{second}.png")
    write_images("photos", range(40, 50))
    os.rename("photos", "moved")
    result, scored = run_eval("moved")
    assert scored == set(range(50)) - trained_seeds
    assert result.excluded_count == result.metrics["excluded_count"] == len(trained_seeds) - 1
    assert result.eval_dir == os.path.abspath("run/eval_validation")
    result, scored = run_eval("moved", dataset_split_name="train")
    assert result.excluded_count == 0 and len(scored & trained_seeds) > 20


@pytest.mark.slow
def test_another_data_set_is_scored_whole_in_its_own_directory(trained_seeds):
    results = [run_eval("photos")[0]]
    for parent in ("north", "south"):
        write_images(f"{parent}/hospital", range(100, 130))
        result, scored = run_eval(f"{parent}/hospital")
        assert scored == set(range(100, 130))
        results.append(result)
    write_images("split/test", range(200, 210))
    results += [run_eval("split")[0], run_eval("south/hospital")[0]]
    expected = ["eval_validation", "eval_all_hospital", "eval_all_hospital_2", "eval_test_split", "eval_all_hospital_2"]
    assert [os.path.basename(result.eval_dir) for result in results] == expected
    assert len(read_csv("run/eval_validation/scores.csv")) == 40 - len(trained_seeds)


def test_a_training_image_in_the_users_test_directory_is_left_out_and_counted():
    write_images("photos/train", range(10))
    write_images("photos/test", range(8, 20))
    save_run(make_model("ab"), "run", factory.get_dataset(None, "train", "photos"))
    duplicate_count = len(list_seeds(factory.get_dataset(None, "train", "photos").list_filenames()) & {8, 9})
    result = densenet_slim.evaluate_model(checkpoint_path="run", dataset_dir="photos", batch_size=4)
    assert (result.count, result.excluded_count) == (12 - duplicate_count, duplicate_count) and duplicate_count
    assert f"Left out: {duplicate_count} images" in pathlib.Path("run/eval_test/report.html").read_text("utf-8")
    model, rows = densenet_slim.load_model("run"), read_csv("run/eval_test/scores.csv")
    expected = model.predict([f"photos/{row['path']}" for row in rows]).probabilities[:, 0]
    assert [float(row["probability:a"]) for row in rows] == pytest.approx(expected, abs=1e-5)


def test_a_public_set_keeps_its_official_split(monkeypatch):
    write_images("photos/train", range(10))
    write_images("photos/test", range(8, 20))
    densenet_slim.convert_dataset(source="photos", dataset_dir="data", validation_fraction=0)
    monkeypatch.setattr(catalog, "PUBLIC_DATASET_NAMES", {catalog.GENERIC_DATASET_NAME})
    save_run(make_model("ab"), "run", factory.get_dataset(None, "train", "data"))
    assert run_eval("data")[1] == set(range(8, 20))
    save_run(make_model("ab"), "leaked", factory.get_dataset(None, "test", "data"))
    with pytest.raises(UserError, match="trained on all 12 images"):
        run_eval("data", "leaked")


def test_an_export_leaves_out_what_its_run_trained_on(trained_seeds):
    densenet_slim.export_model(checkpoint_path="run", output_file="model.pb")
    write_images("photos", range(40, 50))
    assert run_eval("photos", "model.pb")[1] == set(range(50)) - trained_seeds
    shutil.copy("model.pb", "shipped.pb")
    for split_name in (None, "validation"):
        with pytest.raises(UserError, match="shipped.pb.trained_on.* is missing.*--assume_unseen_data"):
            run_eval("photos", "shipped.pb", dataset_split_name=split_name)
    assert len(run_eval("photos", "shipped.pb", assume_unseen_data=True)[1]) == 50
    result, scored = run_eval("photos", "shipped.pb", dataset_split_name="all")
    assert len(scored) == 50 and not result.metrics["overlap_checked"]


def test_a_version_1_run_is_checked_as_far_as_its_data_allows():
    write_images("photos", range(40))
    manifest = read_user_manifest(os.path.abspath("photos"), DataSettings())
    converter.write_if_absent("released", converter.Conversion(manifest, None, None, splitter=assign_row_splits))
    train = factory.get_dataset(None, "train", "released")
    run = make_run_fields(fingerprint=files.compute_digest([train.fingerprint]), examples=train.num_samples)
    save_checkpoint(make_model("ab", run=run), "run")
    held_out = set(range(40)) - list_seeds(train.list_filenames())
    shutil.rmtree("cache")
    assert run_eval("photos")[1] == run_eval("photos", dataset_split_name="validation")[1] == held_out
    write_images("photos", [40])
    assert run_eval("photos")[1] == held_out | {40}  # from the cached conversion
    shutil.rmtree("cache")
    with pytest.raises(UserError, match="has no list of its training images"):
        run_eval("photos")


def apply_random_edit(rows, random, new_seed):
    """Each row is [filename, label, patient, seed of the pixels]."""
    index = random.integers(len(rows))
    match random.choice(["add", "add to a group", "delete", "relabel", "rename", "duplicate", "reorder"]):
        case "add":
            rows.append([f"{new_seed}.png", "a", f"p{new_seed}", new_seed])
        case "add to a group":
            rows.append([f"{new_seed}.png", "b", rows[index][2], new_seed])
        case "delete":
            del rows[index]
        case "relabel":
            rows[index][1] = "a" if rows[index][1] == "b" else "b"
        case "rename":
            rows[index][0] = f"{new_seed}.bmp"
        case "duplicate":
            rows.append([f"{new_seed}.bmp", "a", random.choice([rows[index][2], f"p{new_seed}"]), rows[index][3]])
        case "reorder":
            rows[:] = [rows[other] for other in random.permutation(len(rows))]


def write_source(rows, has_groups):
    """Writes `rows` to a new directory, and returns its CSV or the class directories, with each path's row."""
    root, rows_by_path = pathlib.Path(tempfile.mkdtemp(dir=".")), {f"{row[1]}/{row[0]}": row for row in rows}
    for path, row in rows_by_path.items():
        save_image(root / path, make_image(row[3]))
    if not has_groups:
        return str(root), rows_by_path
    table = [[path, row[1], row[2]] for path, row in rows_by_path.items()]
    write_rows(root / "labels.csv", [["path", "label", "patient_id"], *table])
    return str(root / "labels.csv"), rows_by_path


@pytest.mark.parametrize("has_groups", [False, True])
def test_no_random_edit_scores_a_trained_image_or_leaves_another_unused(has_groups):
    original = [[f"{seed}.png", "ab"[seed // 2 % 2], f"p{seed // 2}", seed] for seed in range(40)]
    source, rows_by_path = write_source(original, has_groups)
    save_run(make_model("ab"), "run", train := factory.get_dataset(None, "train", source))
    trained_rows = [rows_by_path[path] for path in train.list_filenames()]
    predictor, trained_seeds = (
        open_predictor(PredictOptions("run", backend="tensorflow")),
        {row[3] for row in trained_rows},
    )
    for seed in range(12):
        rows, random = [list(row) for row in original], np.random.default_rng(seed)
        for edit_index in range(random.integers(1, 16)):
            apply_random_edit(rows, random, 100 + edit_index)
        source, rows_by_path = write_source(rows, has_groups)
        if seed % 3 == 0:
            source = densenet_slim.convert_dataset(source=source, dataset_dir=f"data{seed}", seed=seed).dataset_dir
        trained_groups = {row[2] for row in trained_rows + rows if has_groups and row[3] in trained_seeds}
        unseen = [
            path for path, row in rows_by_path.items() if row[3] not in trained_seeds and row[2] not in trained_groups
        ]
        selection = Selector(EvalOptions(checkpoint_path="run", dataset_dir=source)).select(predictor)
        assert sorted(selection.examples.names) == sorted(unseen), seed
        assert selection.excluded_count == len(rows) - len(unseen)
