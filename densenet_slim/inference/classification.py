"""The classify command: writes predictions, embeddings and Grad-CAM overlays for image files and directories."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, TextIO, cast

import numpy as np

from densenet_slim.data.images import decoding
from densenet_slim.inference import output_writers
from densenet_slim.inference.image_files import Batch, predict_files, stack_images
from densenet_slim.inference.options import ClassifyOptions
from densenet_slim.inference.overlay_writer import OverlayWriter
from densenet_slim.inference.predictor import Predictor, open_predictor
from densenet_slim.utils import files, progress, text
from densenet_slim.utils.errors import UserError
from densenet_slim.utils.outputs import OutputGuard


def classify_images(options: ClassifyOptions, arguments: Sequence[str]) -> None:
    """Writes a prediction for every readable image in `arguments`, which are files and directories.

    Raises:
        UserError: If the model cannot be loaded, an output would replace an input or a file that classify did not
            write or, after all other predictions are written, an image was unreadable.
    """
    paths = _list_input_files(arguments)
    predictor = open_predictor(options)
    task, errors = predictor.card.task, list[str]()
    inputs = [*(model.source for model in predictor.members or [predictor]), *paths]
    guard = OutputGuard("classify", inputs if options.output_file or options.embeddings_file else [])
    with contextlib.ExitStack() as stack:
        overlays = None
        if options.grad_cam_dir:
            overlays = OverlayWriter(predictor, options.grad_cam_dir, arguments, paths, options.grad_cam_class)
            stack.callback(overlays.close)
        file = sys.stdout
        if options.output_file:
            file = cast(TextIO, stack.enter_context(_open_output(options.output_file, guard, is_binary=False)))
        add_embeddings = None
        if options.embeddings_file:
            add_embeddings = stack.enter_context(_collect_embeddings(predictor, options.embeddings_file, guard))
        write_prediction = output_writers.create_writer(options.format, file, task)
        batches = predict_files(predictor, paths, options.batch_size, bool(overlays or add_embeddings))
        batch_count = -(-len(paths) // options.batch_size)
        for batch in batches if file.isatty() else progress.show_progress(batches, batch_count, "classifying", "batch"):
            errors += batch.errors
            predictions = task.list_predictions(batch.logits, options.top_k, options.format == "text")
            for path, prediction in zip(batch.paths, predictions, strict=True):
                write_prediction(path, prediction)
            if overlays and batch.paths:
                overlays.write_batch(batch)
            if add_embeddings:
                add_embeddings(batch)
    for error in errors:
        progress.print_message(f"skipped {text.escape_unprintable(error)}")
    file_counts = f"{len(paths) - len(errors):,} of {len(paths):,}"
    for content, output_path in (("predictions", options.output_file), ("embeddings", options.embeddings_file)):
        if output_path:
            progress.print_message(f"Wrote {content} for {file_counts} files to {output_path}")
    if errors:
        raise UserError(f"{len(errors):,} of {len(paths):,} files could not be read; they are named above")


def _list_input_files(arguments: Sequence[str]) -> list[str]:
    """Expands directories. A missing file stays in the list, to be reported as unreadable."""
    if not arguments:
        raise UserError("name the image files or directories to classify, after the flags")
    if not any(map(os.path.exists, arguments)):
        raise UserError(f"{text.escape_unprintable(arguments[0])}: no such file or directory")
    paths = []
    for argument in arguments:
        image_paths = decoding.find_images([argument]) if os.path.isdir(argument) else [argument]
        if not image_paths:
            raise UserError(f"{text.escape_unprintable(argument)} contains no images")
        paths += image_paths
    return list(dict.fromkeys(paths))


@contextlib.contextmanager
def _collect_embeddings(predictor: Predictor, path: str, guard: OutputGuard) -> Iterator[Callable[[Batch], None]]:
    """Yields a function that embeds a batch, and then writes the arrays `paths` and `embeddings` to `path`."""
    paths, parts = list[str](), [predictor.compute_embeddings(stack_images([], predictor.card.transform))]

    def add_batch(batch: Batch) -> None:
        assert batch.features is not None
        paths.extend(batch.paths)
        parts.append(batch.features.mean((1, 2)))

    with _open_output(path, guard, is_binary=True) as file:
        yield add_batch
        np.savez(file, paths=np.array(paths, str), embeddings=np.concatenate(parts))


@contextlib.contextmanager
def _open_output(path: str, guard: OutputGuard, is_binary: bool) -> Iterator[IO[Any]]:
    """Yields a file that replaces `path` once it is complete. A pipe is written directly."""
    guard.check([target := files.make_absolute(path)])
    with contextlib.ExitStack() as stack:
        staged_path = target
        if os.path.isfile(target) or not os.path.exists(target):
            directory, name = os.path.split(os.path.realpath(target))
            staged_path = os.path.join(stack.enter_context(files.write_atomically(directory)), name)
        with open(staged_path, "wb") if is_binary else open(staged_path, "w", encoding="utf-8", newline="") as file:
            yield file
    guard.record([target])
