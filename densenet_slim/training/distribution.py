"""The devices and workers of a run, through tf.distribute."""

import dataclasses
import json
import os

import numpy as np
import tensorflow as tf

from densenet_slim.training.config.options import TrainOptions
from densenet_slim.utils import gpu
from densenet_slim.utils.errors import UserError


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A distribution strategy, whether this worker is the chief, and whether the replicas are GPUs."""

    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)
    is_chief: bool = True
    on_gpu: bool = False

    @property
    def replica_count(self) -> int:
        return self.strategy.num_replicas_in_sync

    def get_local_value(self, value: tf.Tensor) -> tf.Tensor:
        """Returns the first local replica's copy of `value`."""
        return self.strategy.experimental_local_results(value)[0]

    def all_gather(self, value: int) -> list[int]:
        """Returns `value` from each replica. It is a collective operation: every worker must call it."""
        if self.replica_count == 1:
            return [value]
        values = self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant([value], tf.int64))
        return self.strategy.gather(values, 0).numpy().tolist()

    def broadcast(self, value: np.ndarray) -> np.ndarray:
        """Returns the first replica's `value`. It is a collective operation: every worker must call it."""
        if self.replica_count == 1:
            return value
        values = self.strategy.experimental_distribute_values_from_function(lambda _: tf.constant(value[None]))
        return self.strategy.gather(values, 0).numpy()[0]


def configure_process(options: TrainOptions) -> None:
    """Sets the process's visible GPUs, logical CPUs and inter-op threads for a run.

    The command calls this before TensorFlow runs any op. `train_model` never calls it.
    """
    gpus = [] if options.clone_on_cpu else gpu.list_gpus()
    tf.config.set_visible_devices(gpus[: options.num_clones], "GPU")
    if not gpus:
        cpus = [tf.config.LogicalDeviceConfiguration()] * options.num_clones
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
        tf.config.threading.set_inter_op_parallelism_threads(options.num_clones)  # each op then uses every core


def create_cluster(options: TrainOptions) -> Cluster:
    """Returns the strategy for --num_clones, --clone_on_cpu and TF_CONFIG, on the devices that the process has.

    Raises:
        UserError: If TF_CONFIG is invalid, or the process has fewer devices than --num_clones.
    """
    clone_count, task, gpu_count = (
        options.num_clones,
        _read_task_role(),
        len(tf.config.get_visible_devices("GPU") if options.clone_on_cpu else gpu.list_gpus()),
    )
    on_gpu = gpu_count > 0 and not options.clone_on_cpu
    if clone_count > max(gpu_count, 1) and not options.clone_on_cpu:
        raise UserError(f"--num_clones={clone_count}, but there are {gpu_count} GPUs; lower it, or add --clone_on_cpu")
    if task and clone_count > 1 and not on_gpu:
        raise UserError(
            f"--num_clones={clone_count}, but a worker without a GPU has one clone; start more workers instead"
        )
    if task:
        return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), task == "chief", on_gpu)
    devices = [f"{'GPU' if on_gpu else 'CPU'}:{index}" for index in range(clone_count)]
    if clone_count == 1:
        return Cluster(tf.distribute.OneDeviceStrategy(devices[0]), on_gpu=on_gpu) if gpu_count else Cluster()
    if not on_gpu and clone_count > len(tf.config.list_logical_devices("CPU")):
        raise UserError(
            f"--num_clones={clone_count} needs {clone_count} logical CPUs; see set_logical_device_configuration"
        )
    return Cluster(tf.distribute.MirroredStrategy(devices), on_gpu=on_gpu)


def _read_task_role() -> str | None:
    """Returns 'chief' or 'worker' according to TF_CONFIG, or None if that is unset."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config:
            return None
        jobs, task_type, index = config["cluster"], config["task"]["type"], int(config["task"]["index"])
        jobs[task_type][index]
    except (ValueError, LookupError, TypeError):
        raise UserError(
            'TF_CONFIG must look like {"cluster": {"worker": ["host1:2222", "host2:2222"]}, '
            '"task": {"type": "worker", "index": 0}}'
        ) from None
    if unsupported_jobs := sorted(set(jobs) - {"chief", "worker"}):
        raise UserError(f"TF_CONFIG has the job {unsupported_jobs[0]!r}; list every machine under 'worker'")
    return "chief" if task_type == "chief" or ("chief" not in jobs and index == 0) else "worker"
