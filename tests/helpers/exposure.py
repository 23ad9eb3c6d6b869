"""Records which images each model trained on and was scored on, from the pixels alone.

An image is one constant color, which is its id and survives cropping and resizing. A model is a digest of its moving
statistics, which every step changes, and which fine-tuning restores even where it replaces the classifier.
"""

import functools
import hashlib
import importlib.metadata
import io
import pathlib

import numpy as np
import tensorflow as tf
from PIL import Image

from densenet_slim.evaluation.examples import Examples
from densenet_slim.inference import predictor
from densenet_slim.nets import functional
from densenet_slim.training import step, validation
from densenet_slim.training.inputs.examples import Examples as TrainingExamples
from densenet_slim.training.inputs.examples import JoinedSplits
from densenet_slim.training.inputs.input_pipeline import InputPipeline
from densenet_slim.training.variables import MOVING

SIDE = 8
_describe_network = functools.cache(functional.describe_network)
_get_version = functools.cache(importlib.metadata.version)


def make_pixels(image_id):
    return np.full((SIDE, SIDE, 3), (image_id, 0, 255), np.uint8)


def read_image_ids(pixels):
    return set(pixels[:, SIDE // 2, SIDE // 2, 0].tolist())


def compute_weights_digest(weights):
    values = np.concatenate([value for name, value in weights.items() if "/moving_" in name])
    return hashlib.sha256(np.sort(values).tobytes()).hexdigest()


def _compute_state_digest(state):
    return compute_weights_digest({"/moving_": state.groups[MOVING].values.numpy()})


@functools.lru_cache(16)
def _decode_shard(content):
    images, start = [], 0
    while start < len(content):  # A record is its length and a checksum, then an Example and a checksum.
        end = start + 12 + int.from_bytes(content[start : start + 8], "little")
        encoded = tf.train.Example.FromString(content[start + 12 : end]).features.feature["image/encoded"]
        images.append(np.asarray(Image.open(io.BytesIO(encoded.bytes_list.value[0]))))
        start = end + 4
    return images


def read_pixels(splits, indices):
    """Returns the stored images at `indices`, which run through all `splits`, without the product's reader."""
    shards = (pathlib.Path(path).read_bytes() for split in splits for path in split.data_sources)
    return np.array([image for shard in shards for image in _decode_shard(shard)])[indices]


def skip_tracing(monkeypatch):
    """Replaces the TensorFlow graphs of train and eval, which take seconds to trace. All else is the product's.

    A step consumes every example of its pipeline and perturbs the moving statistics. Validation gets random logits.
    Images must be RGB and of the network's input size.
    """
    random = np.random.default_rng(0)

    def perturb_weights(state, batches, count, stop):
        values = state.groups[MOVING].values
        values.assign_add(random.uniform(0, 1e-3, values.shape).astype(np.float32))
        state.step.assign_add(count)
        return step.StepResults(count, 1.0, 1.0, 0.0, stop)

    def validate(validator):
        logits = random.normal(size=(len(validator._examples), validator._plan.card.num_classes))
        return validation.score_logits(validator._plan, validator._examples, [logits.astype(np.float32)])

    def repeat_indices(pipeline, first_step, context):
        return tf.data.Dataset.from_tensors({"indices": pipeline.examples.indices}).repeat()

    monkeypatch.setattr(step, "build_step_runner", lambda plan, state, _: functools.partial(perturb_weights, state))
    monkeypatch.setattr(validation.Validator, "run", validate)
    monkeypatch.setattr(InputPipeline, "create_dataset", repeat_indices)
    monkeypatch.setattr(JoinedSplits, "pixels", None)
    monkeypatch.setattr(InputPipeline, "preview_batch", lambda *_: make_pixels(0)[None])
    monkeypatch.setattr(TrainingExamples, "iterate_pixels", lambda x, _: [read_pixels(x.records.parts, x.indices)])
    monkeypatch.setattr(Examples, "iterate_batches", lambda self, *_: iter([read_pixels(self.splits, self.indices)]))
    monkeypatch.setattr(functional, "describe_network", _describe_network)
    monkeypatch.setattr(importlib.metadata, "version", _get_version)


def record_exposure(monkeypatch, on_step, on_score):
    """Wraps the training step, validation and every predictor.

    Args:
        monkeypatch: pytest's fixture.
        on_step: Called with the weights' digests before and after a step, and the ids of the step's images.
        on_score: Called with the weights' digest or an export's path, and the ids of the scored images.
    """
    build_step_runner, run_validator, predictor_class = (
        step.build_step_runner,
        validation.Validator.run,
        predictor.Predictor,
    )

    def wrap_step_runner(plan, state, pipeline):
        run_steps = build_step_runner(plan, state, pipeline)

        def record_steps(batches, count, stop):
            consumed, digest = [next(batches) for _ in range(count)], _compute_state_digest(state)
            results = run_steps(iter(consumed), count, stop)
            pixels = read_pixels(pipeline.examples.records.parts, np.concatenate([x["indices"] for x in consumed]))
            on_step(digest, _compute_state_digest(state), read_image_ids(pixels))
            return results

        return record_steps

    def record_validation(validator):
        pixels = read_pixels(validator._examples.records.parts, validator._examples.indices)
        on_score(_compute_state_digest(validator._state), read_image_ids(pixels))
        return run_validator(validator)

    def create_predictor(*args, **keywords):
        model = predictor_class(*args, **keywords)
        if not model.members:
            key = compute_weights_digest(model.checkpoint.weights) if model.checkpoint else model.source
            compute_logits = model.compute_logits
            object.__setattr__(model, "compute_logits", lambda x: on_score(key, read_image_ids(x)) or compute_logits(x))
        return model

    monkeypatch.setattr(step, "build_step_runner", wrap_step_runner)
    monkeypatch.setattr(validation.Validator, "run", record_validation)
    monkeypatch.setattr(predictor, "Predictor", create_predictor)
