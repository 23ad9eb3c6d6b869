"""Puts the root's nets, datasets and preprocessing inside the wheel's one package."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CustomBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # which loads them from the checkout
            names = ("nets", "datasets", "preprocessing")
            build_data["force_include"] |= {name: f"densenet_slim/{name}" for name in names}
