"""Options for tf.data. A data set's options apply to every pipeline built on it."""

import tensorflow as tf


def make_no_autotune_options() -> tf.data.Options:
    """Disables autotuning, whose thread can miss a cancellation and delay closing an iterator by up to a minute."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return options


def make_private_threadpool_options() -> tf.data.Options:
    """Also gives the pipeline its own thread pool, with one thread per operation."""
    options = make_no_autotune_options()
    options.threading.private_threadpool_size = 0  # One thread per core, separate from the training step's pool.
    options.threading.max_intra_op_parallelism = 1
    return options
