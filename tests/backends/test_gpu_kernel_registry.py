"""Every op that a GPU runs outside XLA has a GPU kernel. TensorFlow would run any other on the host, with copies."""

import functools
import json
import os
import sys

import pytest

from tests.helpers.forked_command import ForkedCommand
from tests.helpers.training import wait_for_exit


def list_ops_without_gpu_kernel(records, directory, settings):
    import tensorflow as tf
    from tensorflow.python.framework import kernels

    from densenet_slim.backends.cuda import selection
    from densenet_slim.training import distribution, step, trainer
    from densenet_slim.training.inputs.input_pipeline import InputPipeline
    from tests.helpers.training import make_options

    options = make_options(records, directory, max_number_of_steps=5, clone_on_cpu=True, **settings)
    distribution.configure_process(options)
    strategy = distribution.create_cluster(options).strategy
    selection._find_unsupported_reason = lambda *_: "is not under test"
    loop = trainer.create_loop(options, distribution.Cluster(strategy, on_gpu=True), directory)
    plan, is_compiled = loop.plan, loop.plan.compute.jit_compile
    size = plan.card.transform.size
    pipeline = InputPipeline(
        plan.train, plan.card.transform, plan.augmentation, size, plan.global_batch, 0, *[is_compiled] * 2
    )
    batch = next(iter(strategy.distribute_datasets_from_function(lambda context: pipeline.create_dataset(0, context))))
    replica_step, resident = (
        step.build_replica_step(plan, loop.state, pipeline),
        pipeline.copy_images_to_devices(strategy),
    )
    function = tf.function(
        lambda *arguments: strategy.run(lambda *each: replica_step(*each), arguments), autograph=False
    )
    graph_def = function.get_concrete_function(batch, tf.constant(0.0), resident).graph.as_graph_def()
    functions = {each.signature.name: each for each in graph_def.library.function}

    def iterate_uncompiled_nodes(nodes):
        for node in nodes:
            if "_XlaMustCompile" not in node.attr or not node.attr["_XlaMustCompile"].b:
                yield node
                for value in (value for value in node.attr.values() if value.HasField("func")):
                    yield from iterate_uncompiled_nodes(functions[value.func.name].node_def)

    def has_gpu_kernel(node):
        return any(
            kernel.device_type in ("GPU", "DEFAULT")
            and all(
                node.attr[each.name].type in each.allowed_values.list.type
                for each in kernel.constraint
                if node.attr[each.name].type
            )
            for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
        )

    nodes = list(iterate_uncompiled_nodes(graph_def.node))
    missing = {
        f"{node.op} {[tf.as_dtype(x.type).name for x in node.attr.values() if x.type]}"
        for node in nodes
        if not has_gpu_kernel(node)
    }
    print(json.dumps([len(nodes), sorted(missing)]), file=sys.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"xla": True, "num_clones": 1},
        {"xla": True, "num_clones": 2},
        {"num_clones": 1, "mixup": True, "cutmix": True, "moving_average_decay": 0.9, "class_balance": True},
        {"num_clones": 2, "precision": "float16", "accumulation_steps": 2, "recipe": "finetune"},
        {"num_clones": 2, "sync_batch_norm": True, "recipe": "paper", "dropout_keep_prob": 0.8},
        {"num_clones": 1, "model_name": "densenet121", "recipe": "paper", "train_image_size": 96},
    ],
)
def test_every_op_of_the_step_has_a_gpu_kernel(color_records, tmp_path, settings):
    check = functools.partial(
        list_ops_without_gpu_kernel, color_records, str(tmp_path), {"precision": "bfloat16"} | settings
    )
    node_count, missing = json.loads(wait_for_exit(ForkedCommand([], dict(os.environ), check)).splitlines()[-1])
    assert node_count > 10 and missing == []
