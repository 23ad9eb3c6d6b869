"""Training time and test accuracy on CIFAR-10, from random weights."""

import json
import pathlib
from collections.abc import Iterator, Mapping

from benchmarks import inputs, peer_recipes
from benchmarks.context import OUR_TURN_SECONDS, PEER_TURN_SECONDS, BenchmarkContext, create_command
from benchmarks.processes import Command, run_to_completion
from benchmarks.results import SECONDS, Comparison
from benchmarks.suites import training

_OUR_EPOCHS = (0.75, 1.25)


def _create_trainer(train_dir: pathlib.Path, flags: Mapping[str, object]) -> Command:
    return create_command("train", train_dir=train_dir, validation_fraction=0, **flags).with_turns(OUR_TURN_SECONDS)


def _fill_our_caches(context: BenchmarkContext, flags: Mapping[str, object]) -> None:
    run_to_completion(_create_trainer(context.clear_directory("warm_up"), {**flags, "max_number_of_steps": 1}))


def _evaluate_run(context: BenchmarkContext, train_dir: pathlib.Path, dataset_dir: pathlib.Path, split: str) -> float:
    eval_dir = context.clear_directory("eval")
    flags = {"dataset_dir": dataset_dir, "dataset_split_name": split, "eval_dir": eval_dir, "report": False}
    run_to_completion(create_command("eval", checkpoint_path=train_dir, **flags))
    return json.loads((eval_dir / "metrics.json").read_text())["accuracy"]


def measure_from_scratch(context: BenchmarkContext) -> Iterator[Comparison]:
    """Compares the peer's whole schedule with our shortest run that is at least as accurate, if there is one."""
    peer_spec, our_epochs = peer_recipes.FROM_SCRATCH, _OUR_EPOCHS
    if context.smoke:
        peer_spec, our_epochs = peer_spec._replace(case=training.SMOKE_CASE, epochs=0.002), (0.01, 0.03)
    case, records = peer_spec.case, inputs.prepare_cifar_records(context)
    recipe = peer_recipes.select_recipe(context, peer_spec)
    setting = training.select_fastest_torch_setting(context, case, training.list_torch_settings(context))
    peer_command = peer_recipes.create_peer_command(context, peer_spec, setting, recipe, "test")
    flags = {"dataset_dir": records, "model_name": case.model}
    _fill_our_caches(context, {**flags, "num_epochs": our_epochs[0]})
    train_dirs = {epochs: context.clear_directory(f"epochs_{epochs}") for epochs in our_epochs}
    commands = [_create_trainer(train_dir, {**flags, "num_epochs": epochs}) for epochs, train_dir in train_dirs.items()]
    peer, *trainers = run_to_completion(peer_command.with_turns(2 * PEER_TURN_SECONDS), *commands)
    peer_accuracy = peer_recipes.read_accuracy(peer)
    for (epochs, train_dir), trainer in zip(train_dirs.items(), trainers, strict=True):
        accuracy = _evaluate_run(context, train_dir, records, "test")
        if accuracy < peer_accuracy:
            title = f"{case.model}, {epochs:g}-epoch run, below the peer's accuracy"
            yield Comparison(title, SECONDS, [trainer.seconds], accuracies=(accuracy, peer_accuracy))
            continue
        yield Comparison(
            f"Train {case.model} on CIFAR-10 to the peer's accuracy ({epochs:g}-epoch run)",
            SECONDS,
            [trainer.seconds],
            f"PyTorch, {peer_spec.epochs:g} epochs of one-cycle SGD",
            [peer.steps[-1].seconds],
            f"{setting}, learning rate {recipe['learning_rate']:g}",
            accuracies=(accuracy, peer_accuracy),
        )
        return
