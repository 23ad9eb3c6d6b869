import functools
import math
import warnings

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tf_slim as slim

from densenet_slim.nets import densenet, functional, nets_factory
from densenet_slim.nets.specs import DenseNetSpec, get_spec
from tests.helpers.evaluation import make_random_values

tf1 = tf.compat.v1


@functools.cache
def describe_named_network(name, num_classes):
    spec = get_spec(name)
    return functional.describe_network(spec, num_classes, spec.default_image_size, 3)


@pytest.mark.parametrize(
    ("name", "num_classes", "parameter_count"),
    [
        ("densenet121", 1000, 7_978_856),
        ("densenet161", 1000, 28_681_000),
        ("densenet169", 1000, 14_149_480),
        ("densenet201", 1000, 20_013_928),
        ("densenet264", 1000, 33_337_704),
        ("densenet121_extra_pool", 1000, 7_978_728),
        ("densenet_cifar", 10, 1_000_618),
        ("densenet_40_12", 10, 1_019_722),
        ("densenet_bc_100_12", 10, 769_162),
        ("densenet_bc_190_40", 10, 25_624_430),
    ],
)
@pytest.mark.slow
def test_parameter_counts(name, num_classes, parameter_count):
    shapes, _ = describe_named_network(name, num_classes)
    assert sum(math.prod(shape) for name, shape in shapes.items() if "moving" not in name) == parameter_count


def test_building_a_network_emits_no_warnings_and_keeps_the_filters():
    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        functional.describe_network(get_spec("densenet_bc_10_4"), 3, 8, 3)
        assert warnings.filters == filters
    assert not [item for item in caught if item.category is UserWarning]


def test_imagenet_maps_and_smallest_input():
    spec = get_spec("densenet")
    assert spec == get_spec("densenet121")
    end_points = describe_named_network("densenet121", 1000)[1].end_points
    assert [end_points[f"block{stage}"].shape[1] for stage in (1, 2, 3, 4)] == [56, 28, 14, 7]
    assert functional.describe_network(spec, 5, spec.min_image_size, 1)[1].end_points["block4"].shape[1] == 1
    with pytest.raises(ValueError, match="at least 29 pixels"):
        functional.describe_network(spec, 5, 28, 3)


@pytest.mark.parametrize(("name", "message"), [("resnet", "unknown model"), ("densenet_bc_50_12", "try 46 or 52")])
def test_bad_names(name, message):
    with pytest.raises(ValueError, match=message):
        nets_factory.get_network_fn(name, 10)


@pytest.mark.slow
def test_trains_in_a_session_as_slim_users_do():
    pixels = np.random.default_rng(0).normal(size=(6, 12, 20, 1))
    with tf.Graph().as_default():
        tf1.set_random_seed(0)
        images = tf1.placeholder(tf.float32, [None, 12, 20, 1])
        network = nets_factory.get_network_fn("densenet_c_10_4", 3, weight_decay=1e-4, is_training=True)
        logits, end_points = network(images)
        assert {"conv1", "block3", "transition2", "last_batch_norm_relu", "Logits", "Predictions"} <= set(end_points)
        assert len(tf1.losses.get_regularization_losses()) == 1 + 6 + 2 + 1
        tf1.losses.sparse_softmax_cross_entropy([0, 1, 2, 0, 1, 2], logits)
        loss = tf1.losses.get_total_loss()
        step = tf1.train.MomentumOptimizer(0.1, 0.9).minimize(loss), tf1.get_collection(tf1.GraphKeys.UPDATE_OPS)
        with tf1.Session() as session:
            session.run(tf1.global_variables_initializer())
            losses = [session.run([loss, step], {images: pixels})[0] for _ in range(30)]
            assert session.run(slim.get_variables_by_name("moving_mean")[0]).any()
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_the_bare_constructor_has_the_same_variables():
    with tf.Graph().as_default():
        densenet.densenet(tf.zeros([1, 32, 32, 3]), 7, scope="densenet121")
        bare = {variable.op.name for variable in slim.get_model_variables()}
    assert bare == set(describe_named_network("densenet121", 1000)[0])


SMALL = DenseNetSpec("net", (1, 2, 1, 1), 4, 6, "small")
IMAGENET = DenseNetSpec("net", (1, 1, 1), 4, 6)
EXTRA_POOL = DenseNetSpec("net", (1, 1, 1), 4, 6, "bare", extra_pool=True)


@functools.cache
def run_densenet(spec, num_classes=3, **options):
    """Returns the output, the end points and the weights that were used, which depend on their names alone."""
    weights = {}

    def get_variable(getter, name, shape, **kwargs):
        weights[name] = np.float32(make_random_values(name, tuple(shape), np.random.default_rng(list(name.encode()))))
        return tf.constant(weights[name])

    with tf.Graph().as_default(), tf1.variable_scope("", custom_getter=get_variable), tf1.Session() as session:
        images = tf.constant(np.random.default_rng(0).normal(size=(2, 64, 96, 3)), tf.float32)
        return *session.run(densenet.densenet(images, num_classes, spec=spec, scope="net", **options)), weights


@pytest.mark.parametrize("name", ["conv1", "pool1", "block1", "transition2", "last_batch_norm_relu"])
def test_final_endpoint_builds_only_the_layers_before_it(name):
    _, all_end_points, all_weights = run_densenet(IMAGENET)
    output, end_points, weights = run_densenet(IMAGENET, final_endpoint=name)
    np.testing.assert_allclose(output, all_end_points[name], atol=1e-5)
    assert list(end_points) == list(all_end_points)[: list(all_end_points).index(name) + 1]
    assert list(weights) == list(all_weights)[: len(weights)]
    assert list(weights)[-1].startswith("net/conv1/BatchNorm" if name == "pool1" else f"net/{name}/")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"final_endpoint": "block9"}, "'block9' is not one of conv1, pool1"), ({"output_stride": 2}, "4, 8, 16")],
)
def test_invalid_backbone_arguments_list_the_valid_ones(options, message):
    with pytest.raises(ValueError, match=message):
        run_densenet(IMAGENET, **options)


@pytest.mark.parametrize("num_classes", [3, None])
@pytest.mark.parametrize(("global_pool", "spatial_squeeze"), [(True, True), (True, False), (False, True)])
def test_global_pool_and_spatial_squeeze(num_classes, global_pool, spatial_squeeze):
    output, end_points, weights = run_densenet(
        IMAGENET, num_classes, global_pool=global_pool, spatial_squeeze=spatial_squeeze
    )
    expected = end_points["last_batch_norm_relu"]
    if global_pool:
        expected = expected.mean((1, 2), keepdims=True)
    if num_classes:
        expected = expected @ weights["net/logits/weights"][0, 0] + weights["net/logits/biases"]
        expected = expected[:, 0, 0] if global_pool and spatial_squeeze else expected
        np.testing.assert_allclose(end_points["Predictions"], scipy.special.softmax(expected, -1), atol=1e-5)
    assert output.shape == expected.shape
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "output_stride"),
    [(SMALL, 1), (SMALL, 2), (SMALL, 4), (SMALL, 8), (IMAGENET, 4), (IMAGENET, 8), (EXTRA_POOL, 4), (EXTRA_POOL, 8)],
)
def test_subsampled_dilated_features_equal_the_nominal_ones(spec, output_stride):
    nominal, _, _ = run_densenet(spec, None, global_pool=False)
    dilated, _, _ = run_densenet(spec, None, global_pool=False, output_stride=output_stride)
    assert dilated.shape[1:3] == (64 // output_stride, 96 // output_stride)
    factor = dilated.shape[1] // nominal.shape[1]
    np.testing.assert_allclose(dilated[:, ::factor, ::factor], nominal, atol=1e-4)
