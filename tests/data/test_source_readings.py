"""A reader assumes only what the files prove: it reads a layout correctly, or stops with advice that works."""

import json
import os
import pathlib
import re
import sys

import pytest

import densenet_slim
from densenet_slim import UserError
from densenet_slim.data.records import tfds_store
from densenet_slim.utils import files
from tests.helpers.data import encode_image, make_noise, make_slim_example, open_split, write_file, write_records
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.layouts import POOL, read_dataset, write_dicom, write_image, write_isic, write_lines

ROOT = pathlib.Path("source")


def convert_source(source=ROOT, **flags):
    return read_dataset(densenet_slim.convert_dataset(source=source, dataset_dir="data", **flags).dataset_dir)


def write_table(header, cells, name="labels.csv"):
    """Writes a row for each of `cells`, after the path of a new image."""
    rows = [f"{write_image(ROOT / f'{index}.png').name},{cell}" for index, cell in enumerate(cells)]
    return write_lines(ROOT / name, f"path,{header}", *rows)


@pytest.mark.parametrize("line_format", ["{name}/{name}{index}", "{name}{index}", "images/{name}/{name}{index}.jpg"])
def test_lists_beside_class_directories_give_the_official_split(line_format):
    lists, expected = {"train": [], "test": []}, {}
    for index in range(10):
        name, split = ("pie", "soup")[index % 2], "train" if index < 6 else "test"
        write_image(ROOT / f"images/{name}/{name}{index}.jpg")
        lists[split].append(line_format.format(name=name, index=index))
        expected[f"images/{name}/{name}{index}.jpg"] = POOL if split == "train" else split, name
    for split, lines in lists.items():
        write_lines(ROOT / f"meta/{split}.txt", *lines)
    assert convert_source() == expected
    with pytest.raises(UserError, match="meta/train.txt lists these images.*--split_lists"):
        convert_source(ROOT / "images")


def test_an_unused_list_of_the_images_stops_the_conversion():
    names = [str(write_image(ROOT / f"{'ab'[index % 2]}/x{index}.png").relative_to(ROOT)) for index in range(8)]
    path = write_lines(ROOT / "reserved.txt", *names[:3])
    write_lines(ROOT / "notes.txt", *names[:2])
    with pytest.raises(UserError, match="reserved.txt lists these images.*--split_lists"):
        convert_source()
    assert [name for name, row in sorted(convert_source(split_lists=f"test={path}").items()) if row[0] == "test"] == (
        sorted(names[:3])
    )


def test_sparse_attribute_columns_do_not_become_the_labels():
    table = write_table("finding,survival,intubated", ["Viral,Y,", "Bacterial,N,Y", "Viral,,N", "Bacterial,,"] * 2)
    with pytest.raises(UserError, match="--label_columns.*'finding'"):
        convert_source(table)
    assert {label for _, label in convert_source(table, label_columns="finding").values()} == {"Viral", "Bacterial"}


def test_image_directories_do_not_become_classes(capsys):
    for index in range(12):
        write_image(
            ROOT / ("IMAGES" if index < 8 else "Validation_Images") / f"{('pit', 'scale')[index % 2]}_{index}.jpg"
        )
    with pytest.raises(UserError, match="could be splits or classes") as error:
        convert_source()
    examples = convert_source(label_pattern=re.search("--label_pattern='(.+?)'", str(error.value))[1])
    assert (examples["IMAGES/pit_0.jpg"], examples["Validation_Images/scale_9.jpg"]) == (
        ("train", "pit"),
        ("validation", "scale"),
    )
    assert "2 classes: pit (6), scale (6)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{25.819 + index:.3f}" for index in range(6)], "--label_mode=regression"),
        ([str(18 + 3 * index) for index in range(24)], "--label_mode=regression"),
        (['"{""choices"": [""cat""]}"', '"{""choices"": [""dog""]}"'] * 2, "line 2: 'label' holds an object"),
        (['"[1, 0, 0]"', '"[0, 1, 1]"'] * 2, "line 2: .* one column for each label"),
    ],
    ids=["measurements", "ages", "objects", "indicator_vectors"],
)
def test_cells_that_need_not_be_class_names_stop_the_conversion(cells, message):
    with pytest.raises(UserError, match=message):
        convert_source(write_table("label", cells))


def test_a_row_that_names_a_directory_labels_its_images():
    expected = {}
    for name, split, patients in (("train", "train", range(4)), ("valid", "validation", range(4, 8))):
        studies = {f"{name}/{('HAND', 'WRIST')[x // 2 % 2]}/patient{x:05}/study1/": x % 2 for x in patients}
        write_lines(ROOT / f"{name}_labeled_studies.csv", *(f"source/{x},{label}" for x, label in studies.items()))
        expected |= {f"{x}image{k}.png": (split, str(label)) for x, label in studies.items() for k in (1, 2)}
    for name in expected:
        write_image(ROOT / name)
    assert convert_source(label_columns="1") == expected


def test_the_rows_of_an_images_boxes_are_its_labels():
    table = write_table("cell,xmin", ["red,3", "red,4", "white,5"])
    table.write_text(table.read_text() + "1.png,white,6\n")
    examples = convert_source(table, label_columns="cell", label_mode="multi")
    assert [examples[f"{index}.png"][1] for index in range(3)] == [["red"], ["red", "white"], ["white"]]


def test_json_lines_label_each_split():
    expected = {}
    for split in ("train", "test"):
        rows = [{"file_name": write_image(ROOT / split / f"{x}.png").name, "label": "ab"[x % 2]} for x in range(4)]
        write_lines(ROOT / split / "metadata.jsonl", *map(json.dumps, rows))
        expected |= {f"{split}/{x['file_name']}": (POOL if split == "train" else split, x["label"]) for x in rows}
    assert convert_source() == expected


def test_image_dir_applies_to_a_directory_of_tables():
    rows = [f"{write_image(pathlib.Path(f'images/pet_{x}.jpg')).stem} {x % 2 + 1} 1 {x % 2 + 1}" for x in range(8)]
    for name, lines in (("list", rows), ("trainval", rows[:6]), ("test", rows[6:])):
        write_lines(ROOT / f"{name}.txt", *lines)
    expected = {f"pet_{x}.jpg": (POOL if x < 6 else "test", str(x % 2 + 1)) for x in range(8)}
    assert convert_source(image_dir="images", label_columns="1") == expected


def test_image_dir_resolves_exported_url_paths():
    names = [write_image(pathlib.Path(f"upload/{index:08x}-photo.jpg")).name for index in range(4)]
    table = write_lines(
        ROOT / "x.csv", "label,image", *(f"{'ab'[k % 2]},/data/upload/1/{x}" for k, x in enumerate(names))
    )
    assert convert_source(table, image_dir="upload") == {x: (POOL, "ab"[k % 2]) for k, x in enumerate(names)}


def test_imagenet_shards_may_be_in_split_directories():
    for split, count in (("train", 3), ("validation", 2)):
        (ROOT / split).mkdir(parents=True)
        records = [make_slim_example(encode_image(make_noise(index)), index + 1) for index in range(count)]
        write_records(ROOT / split / f"{split}-00000-of-00001", records)
    assert open_split(ROOT, "validation", "imagenet").labels.tolist() == [1, 2]


@pytest.mark.parametrize("last_row", ["ISIC_0000099,55,tête,HAM_9,male".encode("cp1252"), b"ISIC_0000099,55"])
def test_an_unreadable_table_of_groups_is_named(last_row):
    write_isic(ROOT)
    path = ROOT / "ISIC_2019_Training_Metadata.csv"
    path.write_bytes(path.read_bytes() + last_row)
    with pytest.raises(UserError, match=path.name):
        convert_source(ROOT / "ISIC_2019_Training_GroundTruth.csv")


def test_records_without_dicom_groups_do_not_pass_for_those_with_them():
    for index in range(8):
        write_dicom(ROOT / f"{'ab'[index % 2]}/{index}.dcm", make_noise(index, (8, 8)), PatientID=f"P{index // 4}")
    convert_source(group_pattern="none")
    with pytest.raises(UserError, match="with other options"):
        convert_source()


def test_installing_a_decoder_renews_the_cached_conversion(monkeypatch):
    write_image(ROOT / "a/0.png"), write_image(ROOT / "b/1.png")
    scan = write_dicom(pathlib.Path("scan.dcm"), make_noise(0, (8, 8)))
    write_file(ROOT / "a/2.dcm", scan.read_bytes())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pydicom", None)
        assert len(read_dataset(ROOT)) == 2
    assert len(read_dataset(ROOT)) == 3


def test_a_tfds_version_is_found_below_a_windows_path(monkeypatch):
    write_lines(ROOT / "pets/1.0.0/dataset_info.json", "{}")
    write_lines(pathlib.Path("source/pets\\1.0.0/dataset_info.json"), "{}")
    monkeypatch.setattr(files, "list_matching_files", lambda directory, pattern: [f"{directory}\\1.0.0"])
    assert tfds_store._find_version_directory("pets", "source") == os.path.join("source", "pets\\1.0.0")
