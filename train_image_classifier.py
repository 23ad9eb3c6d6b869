"""Trains or fine-tunes a DenseNet. The same command again resumes.

  train_image_classifier.py --dataset_dir=data/cifar10 --train_dir=runs/cifar10
  train_image_classifier.py --dataset_dir=photos --train_dir=runs/photos --checkpoint_path=hf:timm/densenet121.tv_in1k

A flag without a default takes its value from the recipe; docs/training.md lists them.
"""

import dataclasses

from absl import flags

from densenet_slim.cli import app
from densenet_slim.training import recipes
from densenet_slim.training.options import TrainOptions as Default

flags.DEFINE_string("train_dir", Default.train_dir, "The folder for checkpoints and logs.")
flags.DEFINE_string("dataset_dir", None, "Records, a folder of class folders, or a CSV.")
flags.DEFINE_string("dataset_name", None, "Needed for records that slim wrote, and for tfds:NAME.")
flags.DEFINE_string("dataset_split_name", Default.dataset_split_name, "The split to train on; join several with +.")
flags.DEFINE_integer("labels_offset", 0, "Subtracted from the labels and the number of classes.", 0)
flags.DEFINE_float("validation_fraction", None, "Share of the training split to hold out; 0 for no validation.", 0, 0.9)

flags.DEFINE_string("model_name", None, "Such as densenet121 or densenet_bc_100_12; by default it suits the images.")
flags.DEFINE_string(
    "preprocessing_name", None, "cifarnet, inception, vgg, pudae, or densenet_paper_cifar|svhn|imagenet."
)
flags.DEFINE_integer("train_image_size", None, "The side of the network's input.", 1)
flags.DEFINE_bool("use_grayscale", False, "Turn images grey first.")
flags.DEFINE_string("checkpoint_path", None, "Weights to start from: a checkpoint, a folder, a file or hf:OWNER/NAME.")
flags.DEFINE_string("checkpoint_exclude_scopes", None, "Comma-separated prefixes of variables not to restore.")
flags.DEFINE_string("trainable_scopes", None, "Comma-separated patterns of variables to train; the rest are frozen.")
flags.DEFINE_bool("ignore_missing_vars", False, "Start afresh the variables that the weights lack.")

flags.DEFINE_enum("recipe", None, recipes.NAMES, "fast; finetune from weights; slim if one of its flags is set.")
flags.DEFINE_float("num_epochs", None, "The length of the run, and of its schedule.", 1e-6)
flags.DEFINE_integer("max_number_of_steps", None, "The step to stop at; also the length, without --num_epochs.", 1)
flags.DEFINE_integer("batch_size", None, "Images for each clone in one forward pass.", 1)
flags.DEFINE_integer(
    "seed", Default.seed, "Decides the starting weights, the order and the augmentation.", 0, 2**31 - 1
)
flags.DEFINE_float("validate_every_epochs", Default.validate_every_epochs, "How often to validate.", 1e-6)
flags.DEFINE_integer("early_stopping_patience", None, "Stop after this many validations without a better score.", 1)

flags.DEFINE_enum("optimizer", None, recipes.OPTIMIZERS, "The optimiser.")
flags.DEFINE_enum("learning_rate_decay_type", None, recipes.DECAY_TYPES, "The schedule.")
for _name in recipes.SLIM_FLAGS:
    if isinstance(_slims := getattr(recipes.Recipe, _name), float):
        flags.DEFINE_float(_name, None, f"As in slim, where it is {_slims}.", *((None, 0) if _slims < 0 else (0,)))
flags.DEFINE_float("label_smoothing", None, "The share of each target that is spread over all classes.", 0, 1)
flags.DEFINE_float("moving_average_decay", None, "Keep an average (EMA) of the weights, for eval and export.", 0, 1)
flags.DEFINE_float("dropout_keep_prob", None, "1 turns dropout off.", 0.01, 1)
flags.DEFINE_bool("class_balance", None, "Give every class an equal share of the loss.")
flags.DEFINE_bool("augment", None, "--noaugment trains on the images as they are.")
flags.DEFINE_bool("flip", None, "--noflip never mirrors an image.")
flags.DEFINE_bool("mixup", None, "Blend pairs of images.")
flags.DEFINE_bool("cutmix", None, "Paste a square of one image into another.")
flags.DEFINE_float("rand_augment", None, "RandAugment's magnitude; 9 is usual.", 0, 10)
flags.DEFINE_bool("progressive_resizing", None, "Train on smaller images at first.")

flags.DEFINE_enum("precision", Default.precision, ["auto", "float32", "bfloat16", "float16"], "Of the computation.")
flags.DEFINE_bool("xla", None, "Compile the whole step. The default is on for a GPU and off for a CPU.")
flags.DEFINE_bool("memory_efficient", False, "Recompute activations for the backward pass instead of keeping them.")
flags.DEFINE_integer("accumulation_steps", 1, "Forward passes whose gradients make one update.", 1, 1024)
flags.DEFINE_integer("num_clones", 1, "The number of GPUs to use on this machine.", 1, 64)
flags.DEFINE_bool("clone_on_cpu", False, "Put the clones on the CPU.")
flags.DEFINE_bool("sync_batch_norm", False, "Normalise over the global batch instead of each clone's.")

flags.DEFINE_integer("log_every_n_steps", Default.log_every_n_steps, "How often to log the loss and the speed.", 1)
flags.DEFINE_float("save_interval_secs", Default.save_interval_secs, "How often to save; 0 for the end only.", 0)
flags.DEFINE_integer("save_summaries_secs", Default.save_summaries_secs, "How often to flush TensorBoard events.", 0)
flags.DEFINE_integer("max_checkpoints", Default.max_checkpoints, "How many checkpoints to keep.", 2)

flags.DEFINE_integer("num_readers", 4, "Accepted for slim's scripts; the input tunes itself.")
flags.DEFINE_integer("num_preprocessing_threads", 4, "Accepted for slim's scripts; the input tunes itself.")
flags.DEFINE_enum("data_format", "NHWC", ["NHWC", "NCHW"], "Accepted for pudae's scripts; the layout is automatic.")
_WORKERS = "describe the workers in TF_CONFIG, as scripts/train_multi_host.sh does; updates are always synchronous"
for _name, _value in {"master": "", "worker_replicas": 1, "num_ps_tasks": 0, "task": 0, "sync_replicas": False}.items():
    app.define_unsupported_flag(_name, _value, _WORKERS)
app.define_unsupported_flag("replicas_to_aggregate", 1, "use --accumulation_steps, or more workers in TF_CONFIG")
app.define_unsupported_flag("quantize_delay", -1, "quantise after training, with export_inference_graph.py --int8")


def main(_: list[str]) -> None:
    from densenet_slim.training import distribution, trainer

    names = [field.name for field in dataclasses.fields(recipes.Recipe) if field.name in flags.FLAGS]
    given = {name: flags.FLAGS[name].value for name in names if flags.FLAGS[name].value is not None}
    options = app.build_config_from_flags(Default, overrides=given)
    trainer.run_training(options, distribution.create_cluster(options.num_clones, options.clone_on_cpu))


if __name__ == "__main__":
    app.run_command(main)
