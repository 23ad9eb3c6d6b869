"""Writes a timm model as ONNX, in float32 and in int8 by ONNX Runtime's static quantization.

python -m benchmarks.peers.timm_export --output_dir=DIR [--images=DIR] [--model=densenet121.tv_in1k]

The files are `timm_float.onnx` and, with --images, `timm_int8.onnx`. Both take `input`, normalized float32
[1, 3, height, width]. Every second image calibrates, and the others measure the top-1 agreement, printed as JSON.
"""

import argparse
import json
import pathlib
import tempfile
import warnings
from collections.abc import Sequence

import numpy as np
import onnxruntime
import timm
import torch
from onnxruntime import quantization
from PIL import Image

FLOAT_FILE, INT8_FILE, INPUT = "timm_float.onnx", "timm_int8.onnx", "input"


class _ImageReader(quantization.CalibrationDataReader):
    def __init__(self, images: Sequence[np.ndarray]) -> None:
        self._feeds = ({INPUT: image} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def write_float_model(model: torch.nn.Module, path: pathlib.Path, image_size: int) -> None:
    """Exports `model` for one image."""
    image = torch.zeros(1, 3, image_size, image_size)
    torch.onnx.export(model, (image,), path, dynamo=False, input_names=[INPUT])


def write_int8_model(float_path: pathlib.Path, path: pathlib.Path, images: Sequence[np.ndarray]) -> None:
    """Quantizes the model at `float_path`, calibrated on `images`, each [1, 3, height, width]."""
    with tempfile.TemporaryDirectory() as directory:
        preprocessed_path = pathlib.Path(directory, "preprocessed.onnx")
        quantization.quant_pre_process(float_path, preprocessed_path, skip_symbolic_shape=True)
        quantization.quantize_static(
            preprocessed_path,
            path,
            _ImageReader(images),
            # Faster and more accurate than quantizing every operator: BatchNormalization has no int8 kernel.
            op_types_to_quantize=["Conv", "Relu", "Gemm"],
            per_channel=True,
            reduce_range=True,  # 8-bit weights saturate on x86 without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )


def load_images(model: torch.nn.Module, directory: pathlib.Path) -> list[np.ndarray]:
    """Returns the files in `directory`, in name order, after the evaluation transform of `model`."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return [transform(Image.open(path).convert("RGB"))[None].numpy() for path in sorted(directory.iterdir())]


def compute_logits(path: pathlib.Path, images: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the logits [len(images), classes] of the ONNX file at `path`."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, {INPUT: image})[0] for image in images])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=pathlib.Path, required=True)
    parser.add_argument("--images", type=pathlib.Path, help="A directory of photos. Without it, int8 is skipped.")
    parser.add_argument("--model", default="densenet121.tv_in1k")
    parser.add_argument("--image_size", type=int, default=224)
    flags = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    float_path, int8_path = flags.output_dir / FLOAT_FILE, flags.output_dir / INT8_FILE
    model = timm.create_model(flags.model, pretrained=True).eval()
    write_float_model(model, float_path, flags.image_size)
    if flags.images:
        images = load_images(model, flags.images)
        write_int8_model(float_path, int8_path, images[::2])
        expected, actual = (compute_logits(path, images[1::2]) for path in (float_path, int8_path))
        agreement = float(np.mean(expected.argmax(1) == actual.argmax(1)))
        print(json.dumps({"int8_agreement": agreement, "image_count": len(expected)}))


if __name__ == "__main__":
    main()
