"""The output check of all commands: a command replaces only files that it wrote and that nobody has modified."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable

from densenet_slim.utils import files
from densenet_slim.utils.errors import UserError

MANIFEST_FILENAME = ".densenet-slim-outputs.json"
_BLOCK_BYTES = 1 << 20


class OutputGuard:
    """Checks and records the outputs of one command. Paths are local or remote, and name files or directory trees.

    A manifest in each output's directory stores the command that wrote the output, and a digest of its contents.

    Args:
        command: The command's name, such as 'eval'.
        inputs: The files that the command reads, and the directories that it searches for images.
    """

    def __init__(self, command: str, inputs: Iterable[str]) -> None:
        self._command = command
        self._inputs = {_resolve_path(path): os.fspath(path) for path in inputs}

    def check_location(self, path: str) -> None:
        """Raises UserError if `path`, with symbolic links resolved or not, is an input or is inside one."""
        absolute = files.make_absolute(path)
        for ancestor in [*_list_ancestors(_resolve_path(path)), *map(_resolve_path, _list_ancestors(absolute))]:
            if ancestor in self._inputs:
                relation = "is also" if ancestor == _resolve_path(path) else "is inside"
                raise UserError(
                    f"the output {path} {relation} the input {self._inputs[ancestor]}; choose another output path"
                )

    def check(self, paths: Iterable[str]) -> None:
        """Raises UserError unless the command may create or replace each of `paths`. Nothing is written."""
        manifests: dict[str, dict[str, list[str]]] = {}
        for path in paths:
            if _is_stream(path):
                continue
            self.check_location(path)
            if not files.exists(files.make_absolute(path)):
                continue
            prefix = os.path.join(_resolve_path(path), "")
            if contained := next((name for key, name in self._inputs.items() if key.startswith(prefix)), None):
                raise UserError(f"the output {path} contains the input {contained}; choose another output path")
            if not _is_empty(files.make_absolute(path)) and not self._is_recorded(path, manifests):
                raise UserError(
                    f"{path} exists, and {self._command} did not write it or it was modified since; "
                    "move or delete it, or choose another output path"
                )

    def is_own_output(self, path: str) -> bool:
        """Returns whether `path` exists, is not an input, and is an unmodified output of this command."""
        exists = files.exists(files.make_absolute(path))
        return exists and _resolve_path(path) not in self._inputs and self._is_recorded(path, {})

    def record(self, paths: Iterable[str]) -> None:
        """Records the current contents of `paths` as this command's outputs, so that a rerun may replace them."""
        manifests: dict[str, dict[str, list[str]]] = {}
        for path in paths:
            if not _is_stream(path):
                directory, name = os.path.split(_resolve_path(path))
                entry = [self._command, _compute_content_digest(os.path.join(directory, name))]
                _load_manifest(directory, manifests)[name] = entry
        for directory, entries in manifests.items():
            with files.write_atomically(directory) as staging_directory:
                document = json.dumps({"format_version": 1, "outputs": entries}, indent=1)
                files.write_bytes(os.path.join(staging_directory, MANIFEST_FILENAME), document.encode())

    def _is_recorded(self, path: str, manifests: dict[str, dict[str, list[str]]]) -> bool:
        directory, name = os.path.split(_resolve_path(path))
        entry = _load_manifest(directory, manifests).get(name)
        return bool(entry) and entry == [self._command, _compute_content_digest(os.path.join(directory, name))]


def hash_path(path: str) -> str:
    """Returns a digest by which `find_hashed_ancestor` recognizes `path`, and which does not disclose it."""
    return files.compute_digest([_resolve_path(path)])


def find_hashed_ancestor(path: str, digests: Collection[object]) -> str | None:
    """Returns `path` or its parent directory whose `hash_path` is in `digests`, or None."""
    ancestors = [*_list_ancestors(_resolve_path(path)), *_list_ancestors(files.make_absolute(path))]
    return next((ancestor for ancestor in ancestors if hash_path(ancestor) in digests), None)


def list_outputs(directory: str, command: str) -> list[str]:
    """Returns the paths in `directory` that `command` has recorded as its outputs."""
    return [
        os.path.join(directory, name) for name, entry in _load_manifest(directory, {}).items() if entry[0] == command
    ]


def _resolve_path(path: str) -> str:
    path = files.make_absolute(path)
    return path.rstrip("/") if files.is_remote(path) else os.path.normcase(os.path.realpath(path))


def _list_ancestors(path: str) -> list[str]:
    """Returns `path` and its parent directories, innermost first."""
    parent = os.path.dirname(path)
    return (
        [path]
        if parent == path or (files.is_remote(path) and "://" not in parent)
        else [path, *_list_ancestors(parent)]
    )


def _is_stream(path: str) -> bool:
    """Returns whether `path` is a device or a pipe, such as /dev/null, which has no contents to lose."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def _is_empty(path: str) -> bool:
    return not (files.list_directory(path) if files.is_directory(path) else files.get_size(path))


def _load_manifest(directory: str, manifests: dict[str, dict[str, list[str]]]) -> dict[str, list[str]]:
    """Returns the entries of `directory`, cached in `manifests`. A missing or corrupt manifest has none."""
    if directory not in manifests:
        try:
            document = json.loads(files.read_bytes(os.path.join(directory, MANIFEST_FILENAME)))
            manifests[directory] = dict(document["outputs"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            manifests[directory] = {}
    return manifests[directory]


def _compute_content_digest(path: str) -> str:
    if files.is_directory(path):
        names = [name for name in files.list_directory(path) if name != MANIFEST_FILENAME]
        return files.compute_digest([name, _compute_content_digest(os.path.join(path, name))] for name in names)
    hasher = hashlib.sha256()
    with files.open_file(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()[:32]
