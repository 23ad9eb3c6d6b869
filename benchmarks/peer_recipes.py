"""The peer that trains from random weights, and the selection of its recipe on held-out training images."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.context import BenchmarkContext
from benchmarks.processes import Command, Process, run_to_completion
from benchmarks.suites import training

Recipe = Mapping[str, object]


class Peer(NamedTuple):
    module: str
    case: training.Case
    epochs: float
    candidates: list[Recipe]
    trial_settings: Recipe  # they make a trial cheaper than the measured run


FROM_SCRATCH = Peer(
    "torch_cifar",
    training.Case("densenet_bc_16_12", 32, 64),
    1.5,
    [{"learning_rate": rate, "shift": shift} for rate, shift in ((0.2, 0), (0.5, 0), (1.0, 0), (0.5, 2))],
    {"epochs": 0.5},
)


def create_peer_command(context: BenchmarkContext, peer: Peer, setting: str, recipe: Recipe, split: str) -> Command:
    """Returns the command that trains `peer` and evaluates it on `split`. `setting` is a key of TORCH_SETTINGS."""
    settings = training.get_peer_settings(peer.case) | training.TORCH_SETTINGS[setting]
    settings |= {"arrays": inputs.prepare_cifar_arrays(context) / "arrays.npz", "epochs": peer.epochs, "split": split}
    return context.create_peer_command(peer.module, {**settings, **recipe})


def read_accuracy(process: Process) -> float:
    """Returns the accuracy that a finished `create_peer_command` printed."""
    return float(re.findall(r"^accuracy (.+)$", process.output, re.MULTILINE)[-1])


def select_recipe(context: BenchmarkContext, peer: Peer) -> Recipe:
    """Returns the candidate with the best validation accuracy. The trials' results are kept in the work directory."""
    if context.smoke:
        return peer.candidates[0]
    path = context.work_dir / "trials.json"

    def run_trial(candidate: Recipe) -> float:
        recipe = {**candidate, **peer.trial_settings}
        key = f"{peer.module}, {peer.case}, {peer.epochs} epochs, {recipe}"
        accuracies = json.loads(path.read_text()) if path.exists() else {}
        if key not in accuracies:
            (process,) = run_to_completion(create_peer_command(context, peer, "channels last", recipe, "validation"))
            accuracies[key] = read_accuracy(process)
            path.write_text(json.dumps(accuracies, indent=1))
        print(f"{key}: validation accuracy {accuracies[key]:.2%}", flush=True)
        return accuracies[key]

    return max(peer.candidates, key=run_trial)
