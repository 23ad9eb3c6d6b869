"""Predicts with a loaded model until it is killed. Each image counts as a step.

python -m benchmarks.predict_loop CHECKPOINT_PATH IMAGE_SIZE PHOTO network|file BATCH_SIZE PROCESS_COUNT

`network` starts from resized pixels, and `file` from the path.
"""

import multiprocessing
import os
import sys

from densenet_slim.inference import image_files
from densenet_slim.inference.model import Model
from densenet_slim.inference.options import PredictOptions
from densenet_slim.inference.predictor import open_predictor


def main(checkpoint_path: str, size: str, photo: str, mode: str, batch_size: str, process_count: str) -> None:
    image_count, paths = multiprocessing.Value("q"), [photo] * int(batch_size)
    predictor = open_predictor(PredictOptions(checkpoint_path, image_size=int(size)))
    model, pixels = Model(predictor), next(image_files.predict_files(predictor, paths, len(paths))).pixels
    for _ in range(int(process_count) - 1):
        if not os.fork():
            break
    while True:
        predictor.compute_logits(pixels) if mode == "network" else model.predict(paths)
        with image_count.get_lock():
            image_count.value += len(paths)
            if len(paths) > 1 or image_count.value % 5 == 0:  # each line wakes the parent process
                print(f"global step {image_count.value}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
