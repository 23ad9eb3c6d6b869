"""Weights from elsewhere, against references that share no code with the network."""

import dataclasses
import functools
import http.server
import json
import pathlib
import threading
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from densenet_slim.checkpoints import loading
from densenet_slim.checkpoints.graph_initialization import create_init_fn
from densenet_slim.checkpoints.importers import timm_weights
from densenet_slim.checkpoints.options import LoadOptions
from densenet_slim.inference.predictor import create_predictor
from densenet_slim.nets import nets_factory, specs
from densenet_slim.transforms.transform import Transform
from densenet_slim.utils.errors import UserError
from tests.helpers.data import write_file
from tests.helpers.evaluation import compute_reference_logits, compute_unfolded_logits, make_image, make_random_values
from tests.helpers.evaluation import isolated_directories as isolated_directories
from tests.helpers.training import ROOT

SMALL = specs.DenseNetSpec("densenet_small", (2, 11, 1, 1), 4, 8)  # eleven layers, as layer10 sorts before layer2
INPUTS = np.random.default_rng(0).standard_normal((2, 64, 64, 3), np.float32)
PARTS = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


@pytest.fixture(autouse=True)
def small_network(monkeypatch):
    monkeypatch.setitem(specs.NAMED_SPECS, SMALL.name, SMALL)


def load_checkpoint(path, **options):
    return loading.load_checkpoint(str(path), LoadOptions(**options), needs_task=False)


def run_reference_network(inputs, same_padding, epsilon, classes=1000):
    """Runs SMALL on random weights. Returns its logits, and the weights in pudae's naming and in timm's."""
    random, pudae, timm = np.random.default_rng(1), {}, {}

    def norm(net, slim_scope, torch_scope):
        gamma, beta, mean, variance = values = [make_random_values(part, net.shape[-1:], random) for part in PARTS]
        for (part, torch_part), value in zip(PARTS.items(), values, strict=True):
            pudae[f"{slim_scope}BatchNorm/{part}"] = timm[f"features.{torch_scope}.{torch_part}"] = value
        timm[f"features.{torch_scope}.num_batches_tracked"] = np.array(7)
        return tf.nn.relu((net - mean) / np.sqrt(variance + epsilon) * gamma + beta)

    def conv(net, side, outputs, slim_scope, torch_scope, stride=1, padding="SAME"):
        kernel = pudae[f"{slim_scope}/weights"] = make_random_values("", (side, side, net.shape[-1], outputs), random)
        timm[f"features.{torch_scope}.weight"] = kernel.transpose(3, 2, 0, 1).copy()
        return tf.nn.conv2d(net, kernel, stride, padding)

    def padding(width):
        return "SAME" if same_padding else [[0, 0], [width, width], [width, width], [0, 0]]

    net = norm(conv(inputs, 7, 8, "conv1", "conv0", 2, padding(3)), "", "norm0")
    net = tf.nn.max_pool2d(net, 3, 2, padding(1))
    for block, layers in enumerate(SMALL.blocks, 1):
        for layer in range(1, layers + 1):
            new, slim, torch = net, f"dense_block{block}/conv_block{layer}", f"denseblock{block}.denselayer{layer}"
            for n, side, outputs in ((1, 1, 16), (2, 3, 4)):
                new = norm(new, f"{slim}/x{n}/", f"{torch}.norm{n}")
                new = conv(new, side, outputs, f"{slim}/x{n}/Conv", f"{torch}.conv{n}")
            net = tf.concat([net, new], 3)
        if block < 4:
            slim, torch = f"transition_block{block}/blk/", f"transition{block}"
            net = conv(norm(net, slim, f"{torch}.norm"), 1, net.shape[-1] // 2, f"{slim}Conv", f"{torch}.conv")
            net = tf.nn.avg_pool2d(net, 2, 2, "VALID")
    pooled = np.mean(norm(net, "final_block/", "norm5"), (1, 2))
    matrix, biases = (
        make_random_values("", (pooled.shape[1], classes), random),
        make_random_values("", (classes,), random),
    )
    pudae |= {"logits/weights": matrix[None, None], "logits/biases": biases}
    timm |= {"classifier.weight": matrix.T.copy(), "classifier.bias": biases}
    return pooled @ matrix + biases, {f"{SMALL.name}/{name}": value for name, value in pudae.items()}, timm


def save_slim(tensors, prefix="tf-densenet.ckpt"):
    values = [tf.constant(value) for value in tensors.values()]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=[*tensors], shape_and_slices=[""] * len(values), tensors=values)
    return prefix


@pytest.fixture(scope="module")
def torch_style():
    logits, _, tensors = run_reference_network(INPUTS, False, 1e-5, classes=3)
    return logits, tensors


@pytest.mark.parametrize("classes", [1000, 1001])
def test_pudaes_checkpoint_provides_its_padding_and_normalization(classes):
    pixels = np.array([make_image(seed, 64) for seed in range(2)])
    inputs = ((pixels - np.array([123.68, 116.78, 103.94])) * 0.017).astype(np.float32)
    logits, tensors, _ = run_reference_network(inputs, True, 1.1e-5, classes)
    slots = {f"{SMALL.name}/conv1/weights/RMSProp": np.zeros(3, np.float32), "global_step": np.int64(9)}
    model = load_checkpoint(save_slim(tensors | slots))
    np.testing.assert_allclose(compute_reference_logits(model, pixels), logits, atol=1e-4)
    assert (model.step, model.card.class_names[classes - 1000]) == (9, "tench, Tinca tinca")
    assert (model.card.transform.short_side, model.card.transform.interpolation) == (256, "legacy")
    assert load_checkpoint(".").source == load_checkpoint("tf-densenet.ckpt.index").source == model.source


def test_a_slim_checkpoint_with_a_wrong_or_missing_variable_is_rejected():
    tensors, name = run_reference_network(INPUTS, True, 1.1e-5)[1], f"{SMALL.name}/final_block/BatchNorm/beta"
    with pytest.raises(UserError, match=r"beta has shape \[2\]"):
        load_checkpoint(save_slim(tensors | {name: np.zeros(2, np.float32)}))
    with pytest.raises(UserError, match="beta holds NaN"):
        load_checkpoint(save_slim(tensors | {name: tensors[name] * np.nan}))
    with pytest.raises(UserError, match="lacks .*beta"):
        load_checkpoint(save_slim({key: value for key, value in tensors.items() if key != name}))
    with pytest.raises(UserError, match="holds no DenseNet"):
        load_checkpoint(save_slim({"vgg/conv1/weights": np.zeros((3, 3, 3, 8), np.float32)}))


def test_safetensors_provide_their_preprocessing_and_names(torch_style, tmp_path):
    safetensors.numpy.save_file(torch_style[1], "model.safetensors")
    settings = {"input_size": [3, 96, 96], "crop_pct": 0.95, "interpolation": "bilinear", "mean": [0.5] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": settings, "label_names": ["a", "b", "c"]}))
    model = load_checkpoint(tmp_path, preprocessing_name=SMALL.name)
    np.testing.assert_allclose(compute_unfolded_logits(model, INPUTS), torch_style[0], atol=1e-4)
    actual = model.card.transform
    assert (actual.size, actual.crop_fraction, actual.interpolation, actual.mean) == (
        96,
        0.95,
        "bilinear",
        (127.5,) * 3,
    )
    assert model.card.class_names == ("a", "b", "c")
    (tmp_path / "config.json").write_text(json.dumps({"global_pool": "max"}))
    with pytest.raises(UserError, match="pools with 'max'"):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_old_torchvision_names_and_half_precision(torch_style, dtype):
    def convert_to_old_name(name):
        return "module." + (name.replace("norm1", "norm.1").replace("conv2", "conv.2"))

    tensors = torch_style[1]
    safetensors.numpy.save_file(tensors, "new.safetensors")
    safetensors.numpy.save_file(
        {convert_to_old_name(k): v.astype(dtype.as_numpy_dtype) for k, v in tensors.items()}, "old.safetensors"
    )
    actual = load_checkpoint("old.safetensors").weights
    for name, value in load_checkpoint("new.safetensors").weights.items():
        np.testing.assert_array_equal(actual[name], value.astype(dtype.as_numpy_dtype).astype(np.float32))


def test_weights_without_a_head_can_only_be_fine_tuned(torch_style):
    safetensors.numpy.save_file({k: v for k, v in torch_style[1].items() if "classifier" not in k}, "w.safetensors")
    assert loading.load_weights("w.safetensors", LoadOptions()).card.class_names == ()
    with pytest.raises(UserError, match="has no classifier"):
        load_checkpoint("w.safetensors")


@pytest.mark.parametrize("seed", range(5))
def test_a_truncated_or_extended_safetensors_file_is_refused(seed, tmp_path):
    generator, path = np.random.default_rng(seed), tmp_path / "damaged.safetensors"
    data = safetensors.numpy.save({f"x{index}": generator.random(index) for index in range(8)}, {"key": "value"})
    for damaged in (data + b"0", *(data[:length] for length in generator.integers(len(data), size=20))):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="not a readable safetensors"):
            timm_weights.import_safetensors_file(str(path))


def test_another_network_is_rejected(torch_style):
    safetensors.numpy.save_file({k: v for k, v in torch_style[1].items() if "layer11" not in k}, "w.safetensors")
    with pytest.raises(UserError, match="is not a supported DenseNet"):
        load_checkpoint("w.safetensors")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("w.safetensors", "not a readable safetensors"),
        ("w.h5", "not a readable Keras"),
        ("w.keras", "not a readable Keras"),
        ("w.pth", "not a readable PyTorch"),
        ("w.txt", "is not a checkpoint"),
    ],
)
def test_files_that_hold_no_weights(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"not weights at all")
    with pytest.raises(UserError, match=message):
        load_checkpoint(name)


def compute_keras_outputs(network, pixels):
    """Gives `network` random weights, and returns its outputs."""
    import keras

    random = np.random.default_rng(2)
    network.set_weights([make_random_values(weight.name, tuple(weight.shape), random) for weight in network.weights])
    return network(keras.applications.densenet.preprocess_input(pixels.astype(np.float32))).numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_keras_densenet_in_its_three_formats(monkeypatch):
    from keras.src.applications.densenet import DenseNet

    monkeypatch.setitem(specs.NAMED_SPECS, "densenet_11", specs.DenseNetSpec("densenet_11", (1, 11, 1, 1), 32, 64))
    network = DenseNet([1, 11, 1, 1], weights=None, input_shape=(64, 64, 3), classifier_activation=None)
    pixels = np.array([make_image(seed, 64) for seed in range(2)])
    logits = compute_keras_outputs(network, pixels)
    network.save_weights("w.weights.h5")
    network.save("w.keras")
    network.save("w.h5")
    first, *others = (load_checkpoint(name) for name in ("w.weights.h5", "w.keras", "w.h5"))
    assert first.card.spec.name == "densenet_11" and np.abs(logits[0] - logits[1]).max() > 0.1
    np.testing.assert_allclose(create_predictor(others[0]).compute_logits(pixels), logits, atol=1e-3)
    for other in others:
        assert other.card == dataclasses.replace(first.card, transform=Transform(64))
        assert other.compute_digest() == first.compute_digest()


def compute_graph_logits(network, checkpoint, num_classes=3, **init_options):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        with tf.compat.v1.variable_scope("outer"):
            logits, _ = nets_factory.get_network_fn(network, num_classes)(tf.constant(INPUTS))
        init_fn = create_init_fn(checkpoint, **({"scope": f"outer/{SMALL.name}"} | init_options))
        graph.finalize()
        init_fn(session)
        return session.run(logits)


@pytest.mark.slow
def test_weights_load_into_a_users_graph(torch_style):
    safetensors.numpy.save_file(torch_style[1], "w.safetensors")
    np.testing.assert_allclose(compute_graph_logits(SMALL.name, "w.safetensors"), torch_style[0], atol=1e-4)
    with pytest.raises(UserError, match="logits/weights has shape"):
        compute_graph_logits(SMALL.name, "w.safetensors", num_classes=4)
    with pytest.raises(UserError, match="check scope=None"):
        compute_graph_logits(SMALL.name, "w.safetensors", scope=None)


def test_pudaes_weights_load_only_into_a_graph_with_their_padding():
    logits, tensors, _ = run_reference_network(INPUTS, True, 1.1e-5, classes=3)
    checkpoint = load_checkpoint(save_slim(tensors))
    np.testing.assert_allclose(compute_graph_logits(checkpoint.card.spec, checkpoint), logits, atol=1e-4)
    with pytest.raises(UserError, match="needs SAME padding"):
        create_init_fn(checkpoint.source)


def test_the_documented_example_loads_a_backbone(torch_style):
    """Runs docs/weights.md's example, with SMALL's file in place of the Hub's DenseNet-121."""
    safetensors.numpy.save_file(torch_style[1], "w.safetensors")
    code = (
        (ROOT / "docs/weights.md").read_text().split("## In your own graph")[1].split("```")[1].removeprefix("python")
    )
    namespace = {}
    exec(code.replace("hf:timm/densenet121.tv_in1k", "w.safetensors").replace("densenet121", SMALL.name), namespace)
    with namespace["session"] as session:
        kernel = session.run(next(v for v in tf.compat.v1.global_variables() if "conv1/weights" in v.name))
        assert session.run(namespace["logits"], {namespace["images"]: np.ones((1, 224, 224, 3))}).shape == (1, 5)
    np.testing.assert_array_equal(kernel, torch_style[1]["features.conv0.weight"].transpose(2, 3, 1, 0))


def load_with_config(tensors, config):
    safetensors.numpy.save_file(tensors, "model.safetensors")
    pathlib.Path("config.json").write_text(json.dumps(config))
    return load_checkpoint("model.safetensors")


def test_timms_legacy_flat_config_is_honored(torch_style):
    config = {"input_size": [3, 96, 96], "mean": [0.5] * 3, "labels": ["a", "b", "c"], "architecture": "densenet121"}
    card = load_with_config(torch_style[1], config | {"model_args": {"drop_rate": 0.1, "act_layer": "relu"}}).card
    assert (card.transform.size, card.transform.mean, card.class_names) == (96, (127.5,) * 3, ("a", "b", "c"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_args": {"global_pool": "max"}}, "pools with 'max'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode is 'border'"),
        ({"pretrained_cfg": {"interpolation": "nearest"}}, "interpolation is 'nearest'"),
        ({"label_names": ["a", "b"]}, "has 3 outputs, but its configuration names 2"),
    ],
)
def test_an_unsupported_timm_config_is_rejected(torch_style, config, message):
    with pytest.raises(UserError, match=message):
        load_with_config(torch_style[1], config)


@pytest.mark.parametrize(
    ("error_name", "message"),
    [
        ("RemoteEntryNotFoundError", "has no model.safetensors"),
        ("RevisionNotFoundError", "has no revision 'v9'"),
        ("RepositoryNotFoundError", "owner/name does not exist"),
    ],
)
def test_a_hub_error_names_its_cause(monkeypatch, error_name, message):
    import huggingface_hub

    def download_file(repo, filename, revision):
        if filename == "config.json" and "Entry" in error_name:
            return filename
        raise getattr(huggingface_hub.errors, error_name)("404 Client Error", response=mock.MagicMock(headers={}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    with pytest.raises(UserError, match=message):
        load_checkpoint("hf:owner/name@v9")


@pytest.mark.parametrize(
    ("status", "message"),
    [(403, "status 403; .*HF_TOKEN"), (429, "status 429; .*HF_TOKEN"), (503, "status 503; try"), (0, "HF_HUB_OFFLINE")],
)
def test_a_hub_status_is_not_reported_as_unreachable(monkeypatch, tmp_path, status, message):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    import huggingface_hub

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        download_file = functools.partial(huggingface_hub.hf_hub_download, **settings)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", not status)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        with pytest.raises(UserError, match=message):
            load_checkpoint("hf:owner/name")
        server.shutdown()


def test_a_hub_revision_is_pinned(torch_style, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub/models--owner--name", "0123abcd" * 5
    write_file(repository / "refs/main", commit.encode())
    write_file(repository / f"snapshots/{commit}/config.json", b"{}")
    write_file(repository / f"snapshots/{commit}/model.safetensors", safetensors.numpy.save(torch_style[1]))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)  # so that no request is sent
    checkpoint = load_checkpoint("hf:owner/name")
    assert (checkpoint.revision, checkpoint.pinned_path) == (commit, f"hf:owner/name@{commit}")
    assert load_checkpoint(checkpoint.pinned_path).compute_digest() == checkpoint.compute_digest()


@functools.cache
def create_keras_backbone():
    """Returns a keras.applications DenseNet with one layer in each block, a uint8 image, and its feature maps."""
    from keras.src.applications.densenet import DenseNet

    base = DenseNet([1, 1, 1, 1], include_top=False, weights=None, input_shape=(32, 32, 3))
    return base, (pixels := np.array([make_image(0, 32)])), compute_keras_outputs(base, pixels)


def save_keras_model(filename, head, is_nested=False, before=()):
    """Saves the backbone under the layers `head`. Returns uint8 images and the model's outputs for them."""
    import keras

    base, pixels, features = create_keras_backbone()
    if is_nested:
        network = keras.Sequential([keras.Input((32, 32, 3)), *before, base, *head])
    else:
        network = keras.Model(base.input, functools.reduce(lambda x, layer: layer(x), head, base.output))
    (network.save_weights if filename.endswith(".weights.h5") else network.save)(filename)
    return pixels, functools.reduce(lambda x, layer: layer(x), head, features).numpy()


def create_keras_head(pooling, output_count, activation):
    from keras import layers

    pool = layers.GlobalAveragePooling2D() if pooling == "avg" else layers.GlobalMaxPooling2D()
    return [pool, layers.Dropout(0.5), layers.Dense(output_count, activation, bias_initializer="ones")]


def compute_logits(checkpoint, pixels):
    card = dataclasses.replace(checkpoint.card, transform=dataclasses.replace(checkpoint.card.transform, size=32))
    return create_predictor(dataclasses.replace(checkpoint, card=card)).compute_logits(pixels)


@pytest.fixture
def shallow_network(monkeypatch):
    monkeypatch.setitem(specs.NAMED_SPECS, "densenet_1", specs.DenseNetSpec("densenet_1", (1, 1, 1, 1), 32, 64))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("filename", "output_count"), [("w.keras", 3), ("w.h5", 3), ("w.weights.h5", 1)])
def test_a_keras_sigmoid_head_is_multi_label(shallow_network, filename, output_count):
    pixels, expected = save_keras_model(filename, create_keras_head("avg", output_count, "sigmoid"))
    model = load_checkpoint(filename, label_mode="multi" if "weights" in filename else None)
    assert (model.card.task.name == "multi") and model.card.transform.size == (224 if "weights" in filename else 32)
    np.testing.assert_allclose(tf.sigmoid(compute_logits(model, pixels)), expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("filename", "pooling", "activation", "message"),
    [
        ("w.keras", "max", "softmax", "GlobalMaxPooling2D"),
        ("w.weights.h5", "max", "softmax", "global_max_pooling2d"),
        ("w.h5", "avg", "tanh", "tanh"),
    ],
)
def test_another_keras_head_can_only_be_fine_tuned(shallow_network, filename, pooling, activation, message):
    save_keras_model(filename, create_keras_head(pooling, 3, activation))
    with pytest.raises(UserError, match=f"can only be fine-tuned: .*{message}"):
        load_checkpoint(filename)
    assert loading.load_weights(filename, LoadOptions()).card.class_names == ()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("filename", ["w.keras", "w.weights.h5"])
def test_a_keras_model_that_rescales_its_input_is_rejected(shallow_network, filename):
    from keras import layers

    save_keras_model(filename, create_keras_head("avg", 1, "sigmoid"), is_nested=True, before=[layers.Rescaling(0.5)])
    with pytest.raises(UserError, match="[Rr]escaling"):
        load_checkpoint(filename)


@pytest.mark.filterwarnings("ignore")
def test_a_nested_and_partly_frozen_keras_backbone_loads_under_any_head(shallow_network):
    from keras import layers

    for layer in create_keras_backbone()[0].layers[:25]:
        layer.trainable = False
    pixels, expected = save_keras_model("linear.h5", create_keras_head("avg", 3, "softmax"), is_nested=True)
    model = loading.load_checkpoint("linear.h5")
    np.testing.assert_allclose(tf.nn.softmax(compute_logits(model, pixels)), expected, atol=1e-4)
    head = [*create_keras_head("avg", 5, "relu"), layers.BatchNormalization(), layers.Dense(3, use_bias=False)]
    for filename, is_nested in (("w.h5", False), ("w.keras", True), ("w.weights.h5", True)):
        save_keras_model(filename, head, is_nested)
        backbone = loading.load_weights(filename)
        assert "its head" in backbone.classifier_error and len(backbone.weights) == len(model.weights) - 2
        assert all(np.array_equal(value, model.weights[name]) for name, value in backbone.weights.items())
