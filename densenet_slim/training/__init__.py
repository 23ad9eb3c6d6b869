"""Training: recipes, optimizers, the input pipeline, the step, the loop and distribution."""

from absl import logging

logger = logging.get_absl_logger()  # absl's module-level functions would add a handler to the caller's root logger
