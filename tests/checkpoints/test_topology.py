"""The cached topology follows the source of nets/densenet.py."""

import pathlib
import shutil

import numpy as np

from densenet_slim.checkpoints import topology
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.nets import densenet, specs
from tests.helpers.evaluation import make_image, make_model


def test_prediction_follows_an_edited_head(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    directory = shutil.copytree(pathlib.Path(specs.__file__).parent, tmp_path / "nets")
    monkeypatch.setattr(specs, "__file__", str(directory / "specs.py"))
    monkeypatch.setattr(topology, "_load_trace", topology._load_trace.__wrapped__)  # as in a new process each time
    model, pixels = make_model(), np.array([make_image(0)])
    assert topology.is_foldable(model.card.spec)

    source = (directory / "densenet.py").read_text().replace("tf.reduce_mean(", "tf.reduce_max(")
    (directory / "densenet.py").write_text(source)
    exec(source, namespace := {"__package__": densenet.__package__, "__name__": densenet.__name__})
    monkeypatch.setattr(densenet, "densenet", namespace["densenet"])
    predictor = create_predictor(model)
    matrix, bias = model.weights["tiny/logits/weights"][0, 0], model.weights["tiny/logits/biases"]
    expected = predictor.compute_features(pixels).max((1, 2)) @ matrix + bias
    np.testing.assert_allclose(predictor.compute_logits(pixels), expected, atol=1e-4)
