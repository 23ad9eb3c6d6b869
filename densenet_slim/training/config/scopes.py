"""Slim's scope lists, which select the variables to restore and to train."""

import re
from collections.abc import Callable

from densenet_slim.checkpoints.importers.slim_weights import convert_pudae_name, convert_to_pudae_name
from densenet_slim.checkpoints.storage import GLOBAL_STEP
from densenet_slim.utils.errors import UserError


def split_scopes(scope_list: str | None) -> list[str]:
    return [scope for item in (scope_list or "").split(",") if (scope := item.strip())]


def _match_scopes(
    names: list[str], flag: str, scope_list: str | None, matches: Callable[[str, str], object]
) -> set[str]:
    """Returns the `names` that match `scope_list`. A scope may omit the root, and a DenseNet's may use pudae's
    names.
    """
    root, selected = names[0].partition("/")[0], set()
    is_densenet = any("/last_batch_norm_relu/" in name for name in names)
    pudae_names = {name: convert_to_pudae_name(name) if is_densenet else name for name in names}
    for scope in split_scopes(scope_list):
        spellings = [scope, f"{root}/{scope}"]
        if is_densenet:
            spellings += [convert_pudae_name(spelling.replace("/Logits", "/logits")) for spelling in spellings]
        try:
            matched = {
                name
                for name in names
                if any(matches(spelling, x) for spelling in spellings for x in (name, pudae_names[name]))
            }
        except re.error as error:
            raise UserError(f"--{flag}: {scope!r} is not a regular expression ({error})") from None
        if not matched and scope != GLOBAL_STEP:  # a new run never restores the step
            known_scopes = ", ".join(dict.fromkeys("/".join(name.split("/")[:2]) for name in names))
            raise UserError(f"--{flag}: {scope!r} matches no variable; the scopes are {known_scopes}")
        selected |= matched
    return selected


def select_excluded_variables(names: list[str], scope_list: str | None) -> set[str]:
    """Returns the `names` that start with a prefix in `scope_list`, the value of --checkpoint_exclude_scopes.

    Raises:
        UserError: If a prefix matches no variable.
    """
    return _match_scopes(names, "checkpoint_exclude_scopes", scope_list, lambda scope, x: x.startswith(scope))


def select_first_blocks(names: list[str], block_count: int) -> frozenset[str]:
    """Returns a DenseNet's `names`, which are in order of use, from the stem to the last of `block_count` blocks."""
    ends = [index + 1 for index, name in enumerate(names) if f"/block{block_count}/" in name]
    return frozenset(names[: max(ends, default=0)])


def select_frozen_variables(names: list[str], scope_list: str | None) -> frozenset[str]:
    """Returns the `names` that match no regular expression in `scope_list`, the value of --trainable_scopes.

    A normalization's moving statistics are frozen unless its gamma or beta is trained.

    Raises:
        UserError: If an expression is invalid or matches no variable.
    """
    if not split_scopes(scope_list):
        return frozenset()
    parameter_names = [name for name in names if "/moving_" not in name]
    trainable = _match_scopes(parameter_names, "trainable_scopes", scope_list, re.match)
    layers = {name.rpartition("/")[0] for name in trainable}
    updated = {name for name in names if "/moving_" in name and name.rpartition("/")[0] in layers}
    return frozenset(names) - trainable - updated
