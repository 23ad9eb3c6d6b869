"""The forms of tables, groups, directories, records and arrays, and the errors for ambiguous ones."""

import numpy as np
import pytest
import tensorflow as tf

from densenet_slim.data import factory
from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources.source_factory import read_user_manifest
from densenet_slim.data.sources.tables.table_columns import read_table_columns
from densenet_slim.utils.errors import UserError
from tests.helpers import layouts
from tests.helpers.data import decode_images, encode_image, make_noise, open_split, private_cache, write_records  # noqa: F401
from tests.helpers.layouts import write_image, write_lines


def make_options(**flags):
    return DataSettings(**flags)


def read_manifest(path, **flags):
    return read_user_manifest(str(path), make_options(**flags))


def list_classes(source):
    return {source.get_relative_name(row): source.task.class_names[label] for row, label in enumerate(source.labels)}


def write_images(root, *names):
    for name in names:
        write_image(root / name)
    return root


@pytest.fixture
def save_table(tmp_path):
    write_images(tmp_path, "x/a1.png", "x/a2.jpg", "y/z/a3.png")
    return lambda *lines: write_lines(tmp_path / "table.txt", *lines)


@pytest.mark.parametrize(
    "lines",
    [
        ["id,label", "a1,cat", "a2,dog", "a3,cat"],
        ["scan;finding", "a1;cat", "a2;dog", "a3;cat"],
        ["Scans of 2024", "", "scan,finding", "a1.png,cat", "a2.jpg,dog", "a3.png,cat"],
        ["a1.png cat", "a2.jpg   dog", "z/a3.png cat"],
        ["file label", "a1.png cat", "a2.jpg dog", "a3.png cat"],
        ["Training list of May", "x/a1.png cat", "x/a2.jpg dog", "y/z/a3.png cat"],
        ["cat,a1.png", "dog,a2.jpg", "cat,a3.png"],
        ["a1\tcat\t0\t31", "a2\tdog\t5\t31", "a3\tcat\t0\t31"],
        ["image,dog,cat", "a1,0,1", "a2,1.000,0E-01", "a3,false,true"],
    ],
)
def test_each_table_form_gives_the_same_labels(save_table, lines):
    assert list_classes(read_manifest(save_table(*lines))) == {
        "x/a1.png": "cat",
        "x/a2.jpg": "dog",
        "y/z/a3.png": "cat",
    }


def test_a_missing_first_image_is_a_row_and_not_a_header(save_table):
    assert list_classes(read_manifest(save_table("a0,dog", "a1,cat", "a2,dog")))["a0"] == "dog"


def test_a_list_file_keeps_the_order_of_its_label_columns(save_table):
    rows = np.tri(3, 12, 9, np.int8)
    source = read_manifest(save_table(*(f"a{k + 1} {' '.join(map(str, row))}" for k, row in enumerate(rows))))
    assert (list(source.task.class_names), source.labels.tolist()) == ([str(k) for k in range(1, 13)], rows.tolist())


def test_a_name_matches_one_file_and_no_mask(save_table, tmp_path):
    table = save_table("id,label", "a1,cat", "a4,dog")
    write_images(tmp_path, "images/a4.png", "masks/a4.png")
    assert list_classes(read_manifest(table))["images/a4.png"] == "dog"
    write_images(tmp_path, "y/a1.jpg")
    with pytest.raises(UserError, match="line 2: 'a1' could be .*x/a1.png or .*y/a1.jpg.*--image_dir"):
        read_manifest(table)


def test_a_missing_path_is_not_replaced_by_a_namesake(tmp_path):
    write_images(tmp_path, "1.png", "2.png", "thumbnails/3.png")
    table = write_lines(tmp_path / "a.csv", "path,label", "1.png,a", "2.png,b", "3.png,a")
    assert list(list_classes(read_manifest(table))) == ["1.png", "2.png", "3.png"]


def test_label_mode_selects_either_reading(save_table):
    one_hot = save_table("path,a,b", "x/a1.png,1,0", "x/a2.jpg,0,1")
    assert read_manifest(one_hot).labels.tolist() == [0, 1]
    assert read_manifest(one_hot, label_mode="multi").labels.tolist() == [[1, 0], [0, 1]]
    for options in (DataSettings(label_mode="multi"), DataSettings().inherit({"label_mode": "multi"})):
        assert read_user_manifest(str(one_hot), options).labels.ndim == 2
    assert read_manifest(save_table("id,a,b", "a1,1,0", "a2,0,1", "a3,0,0"), label_mode="single").labels.tolist() == [
        0,
        1,
    ]
    with pytest.raises(UserError, match="line 3: several labels are positive"):
        read_manifest(save_table("id,a,b", "a1,1,0", "a2,1,1"), label_mode="single")


def test_a_column_of_folds_requires_validation_fold(save_table):
    table = save_table("id,label,kfold", "a1,cat,0", "a2,dog,1", "a3,cat,2.0")
    for flags in ({}, {"validation_fold": 3}):
        with pytest.raises(UserError, match="fold numbers 0, 1, 2; pass one as --validation_fold"):
            read_manifest(table, **flags)
    assert read_manifest(table, validation_fold=0).splits == ["validation", "train", "train"]
    assert read_manifest(table, split_column="none").splits == ["train"] * 3
    table = save_table("id,label,fold,split", "a1,cat,0,train", "a2,dog,1,train", "a3,cat,,test")
    assert read_manifest(table, validation_fold=1).splits == ["train", "validation", "test"]


def test_split_lists(save_table, tmp_path):
    table = save_table("id,label", "a1,cat", "a2,dog", "a3,cat")
    write_lines(tmp_path / "train.txt", "a1.png")
    held_out = write_lines(tmp_path / "test.txt", "y/z/a3.png")
    assert read_manifest(table).splits == ["train", "test"]
    assert "Excluded 1 rows that no split list names, such as table.txt, line 3" in read_manifest(table).messages
    assert read_manifest(table, split_lists="none").splits == ["train"] * 3
    assert read_manifest(table, split_lists=f"val={held_out}").splits == ["train", "train", "validation"]
    write_lines(tmp_path / "trainval.txt", "a1", "a3")
    with pytest.raises(UserError, match="lists .*a3.png, which is also in the test list.*--split_lists"):
        read_manifest(table)


def test_an_empty_list_or_table_of_a_split_is_reported(tmp_path):
    layouts.write_nih(tmp_path / "lists")
    layouts.write_roboflow(tmp_path / "tables")
    for source, name in (("lists/Data_Entry_2017.csv", "lists/test_list.txt"), ("tables", "tables/valid/_classes.csv")):
        write_lines(tmp_path / name)
        with pytest.raises(UserError, match=name):
            read_manifest(tmp_path / source)


def test_one_table_per_split_with_equal_file_names(tmp_path):
    write_images(tmp_path, *(f"{split}/{index}.png" for split in ("train", "val", "test") for index in (0, 1)))
    write_lines(tmp_path / "train.txt", "0.png 1", "1.png 0")
    write_lines(tmp_path / "val.txt", "0.png 0", "1.png 1")
    write_lines(tmp_path / "test.csv", "image,width", "0.png,8", "1.png,8")
    expected = {"train/0.png": "1", "train/1.png": "0", "val/0.png": "0", "val/1.png": "1"}
    assert list_classes(read_manifest(tmp_path)) == expected
    write_lines(tmp_path / "train_clean.txt", "0.png 0")
    with pytest.raises(UserError, match="each of train.txt, train_clean.txt could contain the labels"):
        read_manifest(tmp_path)


def test_other_columns_are_read_for_stored_names_without_the_images(tmp_path):
    table = write_lines(tmp_path / "a.csv", "scan,Site", "v1/a/1.png,north", "b/1,2.0", "7,east", "v1/c/1.png,west")
    names = ["b/1.png", "x/7.dcm", "a/1.png", "d/1.png"]
    assert read_table_columns(str(table), names, ["site"]) == {"site": ["2", "east", "north", None]}
    with pytest.raises(UserError, match="line 4: '7' is ambiguous"):
        read_table_columns(str(table), ["x/7.png", "y/7.png"], ["site"])
    with pytest.raises(UserError, match="has no column 'sex'; it has 'scan', 'Site'"):
        read_table_columns(str(table), names, ["sex"])


def test_the_largest_unit_is_the_group(save_table):
    table = save_table("id,label,Slide ID,study_id", "a1,a,1,7", "a2,b,2,7", "a3,a,3,NA")
    assert read_manifest(table).groups == ["7", "7", ""]
    assert read_manifest(table, group_column="none").groups is None


def test_groups_from_paths(tmp_path):
    write_images(tmp_path, "a/Patient_1/s7-0.png", "b/patient_1/s8-0.png", "b/s7-1.png")
    assert read_manifest(tmp_path).groups == ["patient_1", "patient_1", ""]
    assert read_manifest(tmp_path, group_pattern=r"s(\d)-").groups == ["7", "8", "7"]
    assert read_manifest(tmp_path, group_pattern="none").groups is None
    for pattern, message in (("(", "is not a regular expression"), ("lesion", "matches no path")):
        with pytest.raises(UserError, match=message):
            read_manifest(tmp_path, group_pattern=pattern)


@pytest.mark.parametrize(
    ("examples", "others"),
    [
        (["a/images/1.png", "b/images/1.png"], ["a/masks/1.png", "b/lung masks/1.png"]),
        (["a/x (1).png", "b/face_mask.png"], ["a/x (1)_mask.png", "a/x (1)_mask_1.png"]),
        (["mask/1.png", "no_mask/1.png"], []),
        (["images/1.png", "tables/1.png"], []),
        (["subject01/1.png", "subject02/1.png"], []),
        (["Images/a/1.png", "Images/b/1.png"], ["Annotations/a/1.png"]),
        (["train_set/a/1.png", "train_set/b/1.png"], ["test_set/images/1.png"]),
        (["train/a/1.png", "train/b/1.png"], ["test/test/1.png"]),
    ],
)
def test_only_examples_are_read_from_class_directories(tmp_path, examples, others):
    source = read_manifest(write_images(tmp_path, *examples, *others))
    class_names = [name.replace("/images", "").split("/")[-2] for name in examples]
    assert (list_classes(source), source.groups) == (dict(zip(examples, class_names, strict=True)), None)


@pytest.mark.parametrize("directory", ["a/masks", "masks/a"])
def test_a_directory_that_may_contain_masks_requires_the_flag(tmp_path, directory):
    write_images(tmp_path, "a/1.png", f"{directory}/1.png", "b/1.png")
    with pytest.raises(UserError, match="/masks could contain masks or examples; pass --masks=exclude"):
        read_manifest(tmp_path)
    assert [len(read_manifest(tmp_path, masks=value).names) for value in ("exclude", "include")] == [2, 3]


def write_shard(path, labels, image_key="image", label_key="target", **texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    examples = []
    for index, label in enumerate(labels):
        values = {image_key: encode_image(make_noise(index)), "image_name": f"{path.name}:{index}".encode(), **texts}
        feature = {key: {"bytes_list": {"value": [value]}} for key, value in values.items()}
        feature |= {} if label is None else {label_key: {"int64_list": {"value": [label]}}}
        examples.append(tf.train.Example(features={"feature": feature}).SerializeToString())
    write_records(path, examples)


@pytest.mark.parametrize(
    ("labels_file", "class_names"),
    [([], ["0", "1", "2"]), (["0:a", "1:b", "2:c"], ["a", "b", "c"]), (["b", "c"], ["background", "b", "c"])],
)
@pytest.mark.parametrize("pattern", ["parts_{}_00000-of-00001.tfrecord", "{}/parts-00000-of-00001"])
def test_slim_records_under_any_name(tmp_path, pattern, labels_file, class_names):
    for split, labels in {"train": [1, 1], "val": [2]}.items():
        write_shard(tmp_path / pattern.format(split), labels, "image/encoded", "image/class/label")
    write_lines(tmp_path / "labels.txt", *labels_file)
    for name in (None, "parts"):
        dataset = open_split(tmp_path, "validation", name)
        assert (dataset.class_names, dataset.labels.tolist()) == (class_names, [2])


def test_records_with_other_keys(tmp_path):
    write_shard(tmp_path / "train00-2.tfrec", [1, 0], patient_id=b"IP_7")
    write_shard(tmp_path / "test00-1.tfrec", [None])
    assert layouts.read_dataset(tmp_path) == {"train00-2.tfrec:0": ("train", "1"), "train00-2.tfrec:1": ("train", "0")}
    dataset = open_split(tmp_path)
    np.testing.assert_array_equal(decode_images(dataset), [make_noise(0), make_noise(1)])
    assert dataset.group_hashes[0] == dataset.group_hashes[1] != 0
    write_shard(tmp_path / "own/0.tfrec", [0, 1], "jpeg", "grade")
    with pytest.raises(UserError, match="set --image_key .* it has grade, image_name, jpeg"):
        open_split(tmp_path / "own")
    options = make_options(image_key="jpeg", label_key="grade")
    dataset = factory.get_dataset(None, "train", str(tmp_path / "own"), options=options)
    assert (dataset.labels.tolist(), dataset.is_unsplit) == ([0, 1], True)


def test_records_of_two_data_sets_require_dataset_name(tmp_path):
    write_shard(tmp_path / "bolts_train_0.tfrecord", [0, 1])
    write_shard(tmp_path / "nuts_train_0.tfrecord", [0, 1, 2])
    with pytest.raises(UserError, match="several data sets.*--dataset_name"):
        open_split(tmp_path)
    assert open_split(tmp_path, name="nuts").num_samples == 3


def test_arrays_in_other_forms(tmp_path):
    path, pixels = tmp_path / "a.npz", make_noise(0, (2, 3, 4, 5))
    np.savez(path, X_train=pixels / np.float32(255), y_train=["b", "a"], X_val=pixels[::-1], y_val=["a", "b"])
    dataset = open_split(path)
    np.testing.assert_array_equal(decode_images(dataset), pixels.transpose(0, 2, 3, 1)[1 - dataset.labels])
    np.savez(path, pixels[:, 0], [[1, 1], [0, 1]])
    with pytest.raises(UserError, match="set --image_key .* it has arr_0, arr_1"):
        read_manifest(path)
    assert read_manifest(path, image_key="arr_0", label_key="arr_1").labels.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (np.zeros((2, 8, 8, 8), np.uint8), [0, 1], r"is uint8 \[2, 8, 8, 8\], not 2 numeric 2D images"),
        (np.zeros((3, 8, 8), np.uint8), [0, 1], "one for each label"),
        (np.zeros((2, 8, 8), np.uint8), [0.5, 1], "pass --label_mode=regression"),
        (np.array([None, None]), [0, 1], "cannot read the array 'images'"),
    ],
)
def test_invalid_arrays(tmp_path, images, labels, message):
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    with pytest.raises(UserError, match=message):
        open_split(tmp_path / "a.npz")
