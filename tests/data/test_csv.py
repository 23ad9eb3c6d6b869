"""Converting a CSV: one class or several labels, splits, groups, and its dialects."""

import csv
import io
import pathlib
import unicodedata

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from densenet_slim.data.settings import DataSettings
from densenet_slim.data.sources.tables import csv_file
from densenet_slim.utils.errors import UserError
from tests.helpers.data import make_image_directories, open_split, private_cache, run_convert, write_file  # noqa: F401

CLEAN_CSV = "path,label,split\ni/0.png,café,train\ni/1.png,hot dog,train\ni/2.png,café,val\ni/3.png,hot dog,test\n"
INDICATOR_CSV = "path,age,edema,mass\ni/0.png,34,1,0\ni/1.png,55,,1.0\ni/2.png,61,-1,0\ni/3.png,18,0,-1.0\n"


@pytest.fixture
def save_csv(tmp_path):
    """Writes a CSV beside the images i/0.png to i/39.png."""
    make_image_directories(tmp_path, {"i": 40})
    return lambda text: write_file(tmp_path / "labels.csv", text.encode() if isinstance(text, str) else text)


def read_csv(path, **options):
    return csv_file.read_manifest(str(path), DataSettings(**options))


def get_labels_by_image_index(dataset):
    indices = [int(pathlib.Path(name).stem) for name in dataset.list_filenames()]
    return dict(zip(indices, dataset.labels.tolist(), strict=True))


def test_classes_and_splits(save_csv):
    path = save_csv(CLEAN_CSV)
    assert open_split(path).class_names == ["café", "hot dog"]
    actual = [get_labels_by_image_index(open_split(path, split)) for split in ("train", "validation", "test")]
    assert actual == [{0: 0, 1: 1}, {2: 0}, {3: 1}]


CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN_CSV.splitlines()),
    "title": "Scans of May,,\n\n" + CLEAN_CSV,
    "empty rows": CLEAN_CSV.replace("\n", "\n,,\n\n"),
    "trailing commas": CLEAN_CSV.replace("\n", ",,\n"),
    "index column": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN_CSV.splitlines())),
    "header case": CLEAN_CSV.replace("path,label,split", "File Name,Class,SPLIT"),
    "backslashes": CLEAN_CSV.replace("/", "\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN_CSV),
    "joined to itself": CLEAN_CSV + CLEAN_CSV,
    "row order": "\n".join([CLEAN_CSV.splitlines()[0], *CLEAN_CSV.splitlines()[:0:-1]]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_each_csv_variant_gives_the_same_data(save_csv, variant):
    clean, other = read_csv(save_csv(CLEAN_CSV)), read_csv(save_csv(CSV_VARIANTS[variant]))
    assert (other.task, other.names, other.splits) == (clean.task, clean.names, clean.splits)
    assert other.labels.tolist() == clean.labels.tolist()


@settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.text("ab猫 ,;|\"'\n=<", max_size=6).map("x{}x".format), min_size=2, max_size=6, unique=True),
    delimiter=st.sampled_from(",;\t"),
)
def test_any_class_name_round_trips(save_csv, names, delimiter):
    text = io.StringIO()
    rows = [(f"i/{index}.png", name) for index, name in enumerate(names)]
    csv.writer(text, delimiter=delimiter).writerows([("path", "label"), *rows])
    source = read_csv(save_csv(text.getvalue()), label_separator="none")
    assert [list(source.task.class_names)[label] for label in source.labels] == names


def test_numbered_classes_sort_by_value_however_they_are_written(save_csv):
    source = read_csv(save_csv("path,label\ni/0.png,1.0E+01\ni/1.png,2.0\ni/2.png,2\ni/3.png,NaN\ni/4.png,0\n"))
    assert (list(source.task.class_names), source.labels.tolist()) == (["0", "2", "10"], [2, 1, 1, 0])
    assert "Excluded 1 rows that have no label, such as labels.csv, line 5" in source.messages


@pytest.mark.parametrize(
    ("options", "blank", "uncertain"),
    [
        ({}, -1, -1),
        ({"blank_labels": "negative"}, 0, -1),
        ({"uncertain_labels": "positive"}, -1, 1),
        ({"blank_labels": "positive", "uncertain_labels": "negative"}, 1, 0),
    ],
)
def test_policies_for_unknown_labels(save_csv, tmp_path, options, blank, uncertain):
    dataset = open_split(
        run_convert(save_csv(INDICATOR_CSV), tmp_path / "out", fraction=0, label_columns="edema,mass", **options)
    )
    assert (dataset.class_names, (dataset.task.name == "multi")) == (["edema", "mass"], True)
    assert get_labels_by_image_index(dataset) == {0: [1, 0], 1: [blank, 1], 2: [uncertain, 0], 3: [0, uncertain]}
    stored = [dataset.decoder.decode(record, ["label"])[0] for record in tf.data.TFRecordDataset(dataset.data_sources)]
    assert tf.stack(stored).numpy().tolist() == dataset.labels.tolist()


def test_label_columns_are_sorted_unless_they_are_named(save_csv):
    path = save_csv("path,b,a\ni/0.png,1,0\ni/1.png,1,1\n")
    assert read_csv(path).labels.tolist() == [[0, 1], [1, 1]]
    assert read_csv(path, label_columns=["b", "a"]).labels.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("both", "one", "none", "options"),
    [
        ("b|a", "b", "", {}),
        ("b; a", "b", "", {}),
        ('"b, a"', "b", "", {}),
        ("\"['b', 'a']\"", "['b']", "[]", {}),
        ("b a", "b", "", {"label_separator": " "}),
    ],
)
def test_a_list_in_one_cell(save_csv, both, one, none, options):
    source = read_csv(save_csv(f"image,labels\ni/0.png,{both}\ni/1.png,{one}\ni/2.png,{none}\n"), **options)
    assert (list(source.task.class_names), source.labels.tolist()) == (["a", "b"], [[1, 1], [0, 1], [0, 0]])


def test_one_patient_never_spans_splits(save_csv):
    path = save_csv("path,label,Patient ID\n" + "".join(f"i/{row}.png,{row % 2},{row // 4}\n" for row in range(40)))
    train, validation = (
        {row // 4 for row in get_labels_by_image_index(open_split(path, split))} for split in ("train", "validation")
    )
    assert validation
    assert (train | validation, train & validation) == (set(range(10)), set())


def test_a_label_with_only_positives_and_blanks_requires_blank_labels(save_csv, tmp_path):
    path = save_csv("path,edema,mass\ni/0.png,1,0\ni/1.png,,1\n")
    with pytest.raises(UserError, match="edema has blank cells and no 0; pass --blank_labels=negative"):
        open_split(path)
    for policy, expected in (("negative", 0), ("mask", -1)):
        dataset = open_split(run_convert(path, tmp_path / policy, fraction=0, blank_labels=policy))
        assert get_labels_by_image_index(dataset) == {0: [1, 0], 1: [expected, 1]}


def test_labels_coded_as_1_and_minus_1_require_uncertain_labels(save_csv, tmp_path):
    path = save_csv("path,hat,beard\ni/0.png,1,-1\ni/1.png,-1,1\n")
    with pytest.raises(UserError, match="beard, hat has -1 cells and no 0; pass --uncertain_labels=negative"):
        open_split(path)
    dataset = open_split(run_convert(path, tmp_path / "out", uncertain_labels="negative"))
    assert get_labels_by_image_index(dataset) == {0: [0, 1], 1: [1, 0]}


def test_image_dir_named_columns_and_a_missing_image(save_csv, tmp_path):
    path = save_csv("scan,finding,site\n0.png,a,x\n1.png,b,y\ngone.png,b,y\n")
    options = {"image_dir": str(tmp_path / "i"), "path_column": "scan", "label_columns": ["finding"]}
    assert get_labels_by_image_index(open_split(run_convert(path, tmp_path / "out", **options))) == {0: 0, 1: 1}
    assert "gone.png: No such file" in (tmp_path / "out" / "skipped.txt").read_text()


INVALID_CSVS = {
    "has no header": "red,a\ngreen,b\n",
    "no rows below its header": "path,label\n",
    "save as 'CSV UTF-8'": CLEAN_CSV.encode("cp1252"),
    "line 2: 3 cells under a header of 2": "path,label\ni/0.png,a,b\n",
    "line 2: not valid CSV": 'path,label\ni/0.png,"a\ni/1.png,b\n',
    "'label', is empty": "path,label\ni/0.png,\n",
    "line 4: 'Total' is not an image file": "path,label\ni/0.png,1\ni/1.png,2\nTotal,3\n",
    "--image_dir sets the base directory": "path,label\nx.png,a\ny.png,b\n",
    "line 4: 'split' is 'later'": CLEAN_CSV.replace("val", "later"),
    "line 3: .* has another label at .*line 2": "path,label\ni/0.png,a\ni/0.png,b\n",
    "line 3: group '7' is in test here": "path,label,split,patient\ni/0.png,a,train,7\ni/1.png,b,test,7.0\n",
    "line 4: 'a b' could be one class or several": "path,label\ni/0.png,a\ni/1.png,b\ni/2.png,a b\n",
    "line 6: 'mass' is '2'": "path,edema,mass\n" + "i/0.png,1,0\ni/1.png,1,1\n" * 2 + "i/4.png,1,2\n",
    "name the labels with --label_columns": "path,color,shape\ni/0.png,red,round\n",
}


@pytest.mark.parametrize("message", INVALID_CSVS)
def test_bad_input_names_the_cause(save_csv, message):
    with pytest.raises(UserError, match=message):
        read_csv(save_csv(INVALID_CSVS[message]))
