"""The settings that the commands and the Python API share: defaults, parsing and validation."""

import dataclasses
import inspect
import pathlib
import re

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import densenet_slim
from densenet_slim.cli import audit, compare, convert, evaluate, export, train
from densenet_slim.inference.options import PredictOptions

FUNCTIONS = {
    "convert_dataset": convert.Options,
    "train_model": train.Options,
    "evaluate_model": evaluate.Options,
    "compare_runs": compare.Options,
    "export_model": export.Options,
    "audit_dataset": audit.Options,
    "load_model": PredictOptions,
}


@pytest.mark.parametrize(("name", "flags_class"), FUNCTIONS.items())
def test_api_signature_and_docstring_list_the_flags(name, flags_class):
    function = getattr(densenet_slim, name)
    defaults = {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}
    assert defaults == {field.name: field.default for field in dataclasses.fields(flags_class) if field.metadata}
    assert function.__name__ == name and all(f"    {key}: " in function.__doc__ for key in defaults)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "--batch_size must be at least 1, not 0"),
        ({"batch_size": 2.5}, "--batch_size=2.5 is not a valid int"),
        ({"batch_size": True}, "--batch_size=True is not a valid int"),
        ({"seed": None}, "--seed=None is not a valid int"),
        ({"label_smoothing": 1.5}, "--label_smoothing must be at most 1"),
        ({"learning_rate": -1}, "--learning_rate must be at least 0"),
        ({"learning_rate": float("nan")}, "--learning_rate=nan is not a number"),
        ({"ftrl_learning_rate_power": 0.5}, "--ftrl_learning_rate_power must be at most 0"),
        ({"optimizer": "lion"}, "adadelta|adagrad"),
        ({"mixup": "perhaps"}, "--mixup='perhaps' is not a valid bool"),
        ({"trainable_scopes": ["logits"]}, "--trainable_scopes=['logits'] is not a valid string"),
        ({"task": 1}, "--task=1 is not supported: describe the workers in TF_CONFIG"),
    ],
)
def test_invalid_value_is_named_before_anything_is_written(tmp_path, keywords, message):
    with pytest.raises(densenet_slim.UserError, match=re.escape(message)):
        densenet_slim.train_model(train_dir=tmp_path / "run", **keywords)
    assert not any(tmp_path.iterdir())


def test_unknown_keyword_is_named_with_the_closest_flag():
    with pytest.raises(TypeError, match=r"train_model\(\) .* 'num_epoch'; use 'num_epochs'"):
        densenet_slim.train_model(num_epoch=1)


def test_paths_and_numpy_scalars_become_plain_values():
    flags = train.Options(train_dir=pathlib.Path("a/b"), batch_size=np.int64(8), num_epochs=2, mixup=np.True_)
    values = flags.train_dir, flags.batch_size, flags.num_epochs, flags.mixup
    assert values == ("a/b", 8, 2.0, True) and list(map(type, values)) == [str, int, float, bool]


@pytest.mark.parametrize(
    ("value", "expected"), [("a,b", ["a", "b"]), (("a", "b"), ["a", "b"]), (["a, or b"], ["a, or b"])]
)
def test_label_columns_are_a_sequence_or_comma_separated(value, expected):
    assert train.Options(label_columns=value).label_columns == expected


@settings(derandomize=True, deadline=None, database=None)
@given(strategies.floats() | strategies.floats(0, 1))
def test_float_is_kept_exactly_if_and_only_if_within_bounds(value):
    if 0 <= value <= 1:
        assert train.Options(label_smoothing=value).label_smoothing == value
    else:
        with pytest.raises(densenet_slim.UserError, match="--label_smoothing"):
            train.Options(label_smoothing=value)
