"""Training images per second and peak memory, against each setting of PyTorch and Keras."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import inputs, machine
from benchmarks.context import OUR_TURN_SECONDS, PEER_TURN_SECONDS, BenchmarkContext, create_command
from benchmarks.processes import Command, measure_step_rates, open_processes
from benchmarks.results import IMAGES_PER_SECOND, Comparison


class Case(NamedTuple):
    model: str
    size: int
    batch: int

    def __str__(self) -> str:
        return f"{self.model}, {self.size} px, batch {self.batch}"


TUNED_CASES = (Case("densenet_bc_100_12", 32, 64), Case("densenet121", 224, 32))
# Shapes that no kernel was tuned on. After changing them, run with --prepare.
UNTUNED_CASES = (Case("densenet_28_20", 32, 100), Case("densenet161", 96, 16))
SMOKE_CASE = Case("densenet_bc_10_4", 32, 8)

SGD_FLAGS = {"recipe": "fast", "optimizer": "nesterov", "momentum": 0.9, "learning_rate": 0.01, "weight_decay": 1e-4}
COMPILED = "compiled"
TORCH_SETTINGS = {
    "channels first": {"channels_last": False, "compiled": False},
    "channels last": {"channels_last": True, "compiled": False},
    COMPILED: {"channels_last": True, "compiled": True},
}
EAGER_SETTINGS = [name for name in TORCH_SETTINGS if name != COMPILED]


def list_torch_settings(context: BenchmarkContext) -> list[str]:
    return EAGER_SETTINGS if context.smoke else list(TORCH_SETTINGS)


def get_peer_settings(case: Case) -> dict[str, object]:
    return case._asdict() | {"classes": 10, "bfloat16": machine.has_bfloat16()}


def create_torch_command(context: BenchmarkContext, case: Case, setting: str) -> Command:
    """Returns PyTorch's endless training loop for `case`. `setting` is a key of TORCH_SETTINGS."""
    settings = get_peer_settings(case) | TORCH_SETTINGS[setting]
    return context.create_peer_command("torch_speed", settings)


def create_trainer_command(context: BenchmarkContext, case: Case, run_name: str, **flags: object) -> Command:
    """Returns our trainer for `case` on records, at full size, logging each step. It never validates or saves."""
    records = (inputs.prepare_cifar_records if case.size <= 32 else inputs.prepare_photo_records)(context)
    defaults = {
        "dataset_dir": records,
        "train_dir": context.clear_directory(run_name),
        "model_name": case.model,
        "train_image_size": case.size,
        "batch_size": case.batch,
        "max_number_of_steps": 1_000_000,
        "progressive_resizing": False,
        "log_every_n_steps": 1,
        "save_interval_secs": 0,
        "validation_fraction": 0,
    }
    return create_command("train", **defaults | flags)


def select_fastest_torch_setting(context: BenchmarkContext, case: Case, settings: Sequence[str]) -> str:
    """Returns the one of `settings` with the most steps per second, in one repeat of turns."""
    commands = [create_torch_command(context, case, setting).with_turns(PEER_TURN_SECONDS) for setting in settings]
    with open_processes(*commands) as processes:
        return max(zip(measure_step_rates(processes, 1, context.min_turn_count), settings, strict=True))[1]


def _measure_case(context: BenchmarkContext, case: Case, is_tuned: bool) -> Iterator[Comparison]:
    """The peers run one at a time, since all together can exceed the memory."""
    peers = {("PyTorch", name): create_torch_command(context, case, name) for name in list_torch_settings(context)}
    if is_tuned:  # on a CPU, XLA is Keras's slowest setting
        peers["Keras 3", ""] = context.create_peer_command("keras_speed", get_peer_settings(case) | {"xla": False})
    command = create_trainer_command(context, case, "trainer", **SGD_FLAGS).with_turns(OUR_TURN_SECONDS)
    with open_processes(command) as (trainer,):
        for (peer, setting), peer_command in peers.items():
            with open_processes(peer_command.with_turns(PEER_TURN_SECONDS)) as (peer_process,):
                rates = measure_step_rates([peer_process, trainer], context.repeat_count, context.min_turn_count)
                peak_mb = trainer.read_peak_memory_mb(), peer_process.read_peak_memory_mb()
            peer_values, values = ([case.batch * rate for rate in repeats] for repeats in rates)
            yield Comparison(
                f"Train {case}", IMAGES_PER_SECOND, values, peer, peer_values, setting, peak_mb, is_headline=is_tuned
            )


def measure_tuned_cases(context: BenchmarkContext) -> Iterator[Comparison]:
    for case in [SMOKE_CASE] if context.smoke else TUNED_CASES:
        yield from _measure_case(context, case, True)


def measure_untuned_cases(context: BenchmarkContext) -> Iterator[Comparison]:
    for case in [SMOKE_CASE._replace(size=40)] if context.smoke else UNTUNED_CASES:
        yield from _measure_case(context, case, False)
