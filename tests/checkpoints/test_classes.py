"""How a data set's classes line up with a model's outputs."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_slim.checkpoints.class_mapping import align_labels, get_default_class_names, map_class_ids
from densenet_slim.data import factory
from densenet_slim.data.settings import DatasetOptions
from densenet_slim.utils.errors import UserError
from tests.helpers.evaluation import make_card

WORDS = get_default_class_names(1000)
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def make_dataset(names, labels):
    labels = np.array(labels)
    return types.SimpleNamespace(
        class_names=list(names),
        num_classes=len(names),
        labels=labels,
        num_samples=len(labels),
        task=make_card(None, None, names, labels.ndim == 2).task,
    )


@pytest.mark.parametrize("outputs", [1000, 1001])
@pytest.mark.parametrize("spelling", ["wordnet", "words"])
@pytest.mark.parametrize(("background", "labels_offset"), [(0, 0), (1, 0), (1, 1)])
def test_imagenet_is_never_off_by_one(outputs, spelling, background, labels_offset):
    names = (
        factory.get_class_names(DatasetOptions(dataset_name="imagenet"))
        if spelling == "wordnet"
        else ["background", *WORDS]
    )
    data = make_dataset(names[1 - background :], np.arange(1000) + background)
    actual = align_labels(make_card(None, None, get_default_class_names(outputs), False), data, labels_offset)
    assert actual.tolist() == list(range(outputs - 1000, outputs))


def test_a_background_image_or_unnamed_classes_are_rejected():
    for data in (make_dataset(["background", *WORDS], [0, 1]), make_dataset(list(map(str, range(1001))), [1, 1000])):
        with pytest.raises(UserError, match="the classes disagree"):
            align_labels(make_card(None, None, WORDS, False), data)


def test_some_of_imagenets_classes_with_both_cranes():
    assert map_class_ids(WORDS, ["n01440764", "n02012849", "n03126707", "crane"]).tolist() == [0, 134, 517, -1]


def test_a_misspelling_is_accepted_with_a_message_and_another_class_is_not(capsys):
    assert align_labels(
        make_card(None, None, DIGITS, False), make_dataset([*DIGITS[:6], "size", *DIGITS[7:]], [6, 9])
    ).tolist() == [6, 9]
    assert "'size' as 'six'" in capsys.readouterr().err
    with pytest.raises(UserError, match="no output for 'cat'"):
        align_labels(make_card(None, None, DIGITS, False), make_dataset([*DIGITS[:9], "cat"], [9]))


def test_case_counts_only_where_it_tells_classes_apart():
    assert map_class_ids(["Sea_Lion", "dog"], ["DOG", "sea lion"]).tolist() == [1, 0]
    assert map_class_ids(["A", "a"], ["A"]).tolist() == [0]


def test_weights_without_names_go_by_position():
    assert map_class_ids(get_default_class_names(3), ["x", "y", "z"]).tolist() == [0, 1, 2]
    assert map_class_ids(get_default_class_names(3), ["x", "y", "z", "w"], labels_offset=1).tolist() == [-1, 0, 1, 2]
    assert map_class_ids(get_default_class_names(3), ["x", "y"]).tolist() == [-1, -1]


def test_multi_label_classes_that_the_data_lacks_are_masked():
    assert align_labels(make_card(None, None, "abc", True), make_dataset("ca", [[1, 0]])).tolist() == [[0, -1, 1]]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(25)), st.integers(1, 25))
def test_any_order_of_any_subset_is_matched_by_name(order, count):
    names = [f"class{index}" for index in range(25)]
    assert map_class_ids(names, [names[index] for index in order[:count]]).tolist() == order[:count]


@pytest.mark.parametrize(("ours", "theirs"), [("male", "female"), ("grade 1", "grade 2"), ("A+", "A-"), ("1 2", "12")])
def test_a_similar_name_is_another_class(ours, theirs):
    with pytest.raises(UserError, match="the classes disagree"):
        align_labels(make_card(None, None, [*DIGITS[:9], ours], False), make_dataset([*DIGITS[:9], theirs], [9]))


def test_separators_are_spelling():
    assert map_class_ids(["T-shirt", "sea lion"], ["SeaLion", "t_shirt"]).tolist() == [1, 0]


def test_unnamed_outputs_need_names_where_text_and_numeric_order_differ():
    names = [str(index) for index in range(12)]
    dataset = make_dataset(names, [2, 10])
    with pytest.raises(UserError, match="--class_names_file"):
        align_labels(make_card(None, None, names, has_class_names=False), dataset)
    assert list(align_labels(make_card(None, None, sorted(names)), dataset)) == [4, 2]
    unambiguous = make_card(None, None, names[:10], has_class_names=False)
    assert list(align_labels(unambiguous, make_dataset(names[:10], [2, 9]))) == [2, 9]
