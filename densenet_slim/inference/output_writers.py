"""Classify's output formats: text, CSV and JSON Lines."""

import json
from collections.abc import Callable
from typing import TextIO

from densenet_slim.tasks.base import Row, Task
from densenet_slim.utils import text


def create_writer(format: str | None, file: TextIO, task: Task) -> Callable[[str, list[Row]], None]:
    """Writes any header to `file`, and returns a function that writes one image's path and `Task.list_predictions`."""

    def write_csv(path: str, entries: list[Row]) -> None:
        text.write_csv(file, ([path, *map(entry.get, task.prediction_fields)] for entry in entries))

    def write_json(path: str, entries: list[Row]) -> None:
        predictions = [{name: value for name, value in entry.items() if name != "rank"} for entry in entries]
        file.write(
            text.escape_surrogates(json.dumps({"path": path, "predictions": predictions}, ensure_ascii=False)) + "\n"
        )

    def write_text(path: str, entries: list[Row]) -> None:
        encoding = file.encoding or "utf-8"  # a terminal's encoding may lack some characters
        for line in [path, *(f"  {task.format_prediction(entry)}" for entry in entries)]:
            file.write(text.escape_unprintable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")

    if format == "csv":
        text.write_csv(file, [["path", *task.prediction_fields]])
    return {"csv": write_csv, "jsonl": write_json}.get(format or "", write_text)
