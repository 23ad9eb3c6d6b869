"""Compiles the folded graph for `inference_kernels`: a memory region for each tensor, and a job for each pass.

A dense block is one buffer, into which each layer writes its channels. Normalization and ReLU are fused into the next
convolution or pool. Input channels whose weights are all zero are omitted from a convolution's taps.
"""

import dataclasses
import hashlib
import json
import math
import pathlib
from typing import Any

import numpy as np

from densenet_slim.backends.cpu import winograd_matrices
from densenet_slim.backends.cpu.inference import inference_jobs
from densenet_slim.backends.cpu.inference.inference_jobs import (
    AVERAGE_POOL,
    COLUMNS,
    CONVOLUTION,
    HAS_AVX512,
    MAX_POOL,
    PRODUCT_COLUMNS,
    ROWS,
    SPARSE,
    SPARSE_ROWS,
    SPARSE_SIDE,
    WINOGRAD_2,
    WINOGRAD_4,
    Job,
)
from densenet_slim.backends.cpu.winograd_matrices import F2_KERNEL, F4_KERNEL
from densenet_slim.checkpoints import topology
from densenet_slim.checkpoints.model_card import LoadedCheckpoint
from densenet_slim.graph import folding, nodes
from densenet_slim.nets.specs import DenseNetSpec
from densenet_slim.utils import dtypes
from densenet_slim.utils.cache import CHECKSUM_BYTES, Cache

_WINOGRAD_VARIANTS = {2: (WINOGRAD_2, F2_KERNEL), 4: (WINOGRAD_4, F4_KERNEL)}  # by the side of an output tile
_MIN_SPARSE_WIDTH = SPARSE_SIDE  # with fewer output channels, the padding of a panel cancels the gain
_MIN_WINOGRAD_4_SIDE = 24  # smaller maps have too few tiles to repay the loading of 36 matrices
_BLOCK_PADDING = 16  # unused channels after those of a dense block
_CHUNK_PIXELS = 4096  # smaller images are run several at a time, up to this many pixels
_CACHE = Cache("programs", 1 << 30)
_JOBS_PER_THREAD = 8  # for each pass, so that threads of unequal speed finish together


def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Returns `size` zeros that start on a cache line."""
    raw = np.zeros(size * np.dtype(dtype).itemsize + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][: len(raw) - 64].view(dtype)


@dataclasses.dataclass(frozen=True)
class Region:
    """Images in memory, with a border of zeros that no job overwrites."""

    start: int
    image_count: int
    height: int
    width: int
    channel_count: int  # of the whole buffer
    pads: nodes.Pads

    @property
    def padded_shape(self) -> nodes.Shape:
        return self.height + sum(self.pads[0]), self.width + sum(self.pads[1]), self.channel_count

    @property
    def row_stride(self) -> int:
        return self.padded_shape[1] * self.channel_count

    @property
    def size(self) -> int:
        return self.image_count * math.prod(self.padded_shape)

    def get_offsets(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns the pixels' offsets in memory, [images, *rows.shape]. Negative rows and columns are in the border."""
        offsets = (rows + self.pads[0][0]) * self.row_stride + (columns + self.pads[1][0]) * self.channel_count
        return self.start + np.add.outer(np.arange(self.image_count) * math.prod(self.padded_shape), offsets)

    def get_view(self, memory: np.ndarray) -> np.ndarray:
        """Returns the images without their border, as a view of `memory`."""
        (top, _), (left, _) = self.pads
        images = memory[self.start :][: self.size].reshape(-1, *self.padded_shape)
        return images[:, top : top + self.height, left : left + self.width]


class _Arena:
    """Concatenates arrays, each aligned to a cache line and followed by zeros for vector loads past its end."""

    def __init__(self, dtype: Any) -> None:
        self._dtype, self._parts, self._size = dtype, list[tuple[int, np.ndarray]](), 0

    def add(self, values: np.ndarray) -> int:
        self._parts.append((self._size, values.ravel()))
        self._size += _get_padded_size(values.size)
        return self._parts[-1][0]

    def concatenate(self) -> np.ndarray:
        buffer = allocate_aligned(self._size, self._dtype)
        for start, values in self._parts:
            buffer[start : start + len(values)] = values
        return buffer


def _get_padded_size(size: int) -> int:
    return (size // COLUMNS + 2) * COLUMNS


def _choose_tile_side(conv: nodes.Conv, dtype: np.dtype) -> int:
    """Returns the side of Winograd's output tiles, or 1 for a direct convolution."""
    if (conv.side, conv.stride) != (3, 1) or conv.kernel.shape[2] < 16:  # the transforms would cost more than they save
        return 1
    return 4 if dtype == np.float32 and min(conv.shape[:2]) >= _MIN_WINOGRAD_4_SIDE else 2


def _uses_sparse_product(conv: nodes.Conv, dtype: np.dtype) -> bool:
    """For a 1x1 convolution with a fused ReLU. With AVX-512, or few outputs, the dense product is kept."""
    return dtype == np.float32 and not HAS_AVX512 and conv.shape[2] >= _MIN_SPARSE_WIDTH


def _split_job(job: Job, thread_count: int) -> list[Job]:
    if job.kind == SPARSE:  # each part reads all the weights
        step = math.ceil(job.row_count / (thread_count * math.ceil(job.row_count / (thread_count * SPARSE_ROWS))))
    else:
        step = ROWS * math.ceil(job.row_count / (ROWS * thread_count * _JOBS_PER_THREAD))
    inputs_per_row = job.depth if job.kind in (AVERAGE_POOL, MAX_POOL) else 1
    outputs_per_row = {WINOGRAD_2: 4, WINOGRAD_4: 16}.get(job.kind, 1)
    return [
        job._replace(
            row_count=min(step, job.row_count - row),
            input_offsets=job.input_offsets + row * inputs_per_row,
            output_offsets=job.output_offsets + row * outputs_per_row,
        )
        for row in range(0, job.row_count, step)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A network as the arguments of `inference_kernels.run_jobs`, with the steps that precede and follow it."""

    passes: list[Job]  # each over all images of `input`
    input: Region  # of the normalized images
    output: Region  # of the last feature maps
    memory_size: int
    max_channel_count: int
    min_variance: float | None  # if each image is standardized
    affine: np.ndarray  # otherwise, the scale and the shift of each input channel
    class_weights: np.ndarray  # [classes, channels]
    class_biases: np.ndarray
    tables: np.ndarray
    constants: np.ndarray

    def list_jobs(self, image_count: int, thread_count: int) -> np.ndarray:
        """Returns the passes over the first `image_count` images, split by rows. The split changes no result."""
        jobs: list[Job] = []
        for job in self.passes:
            job = job._replace(row_count=job.row_count // self.input.image_count * image_count)
            parts = _split_job(job, thread_count) if thread_count > 1 else [job]
            jobs += [part._replace(pass_size=len(parts)) for part in parts]
        return np.array(jobs, np.int64)

    def to_bytes(self) -> bytes:
        """Returns JSON after its length, and then the arrays, aligned to 64 bytes within a cache entry's file."""
        arrays = {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        fields = {name: value for name, value in vars(self).items() if name not in arrays}
        header = json.dumps([fields, [(name, x.dtype.name, x.shape) for name, x in arrays.items()]], default=vars)
        parts, size = [len(header).to_bytes(8), header.encode()], CHECKSUM_BYTES + 8 + len(header)
        for array in arrays.values():
            parts += [bytes(-size % 64), array.tobytes()]
            size += -size % 64 + array.nbytes
        return b"".join(parts)

    @classmethod
    def from_buffer(cls, content: Any) -> "Program":
        """Inverts `to_bytes`. The arrays are views of `content` where that aligns them."""
        offset = 8 + int.from_bytes(bytes(content[:8]))
        fields, layouts = json.loads(bytes(content[8:offset]))
        for name, dtype, shape in layouts:
            offset += -(CHECKSUM_BYTES + offset) % 64
            fields[name] = array = np.ndarray(shape, dtype, content, offset)
            if array.ctypes.data % 64:
                fields[name] = allocate_aligned(array.size, dtype).reshape(shape)
                fields[name][...] = array
            offset += array.nbytes
        regions = {name: Region(**fields[name]) for name in ("input", "output")}
        return cls(**fields | regions | {"passes": [Job(*job) for job in fields["passes"]]})


def load_program(checkpoint: LoadedCheckpoint, precision: str) -> Program:
    """Returns the program of a foldable DenseNet. It is cached, because compiling it takes as long as ten images."""
    spec, transform = checkpoint.card.spec, checkpoint.card.transform
    assert isinstance(spec, DenseNetSpec)
    hasher = hashlib.sha256()
    for name, value in checkpoint.weights.items():  # in memory order, because copying them would take longer
        hasher.update(repr((name, value.dtype.str, value.shape, value.strides)).encode())
        hasher.update(value.ravel("K").data)
    key = [hasher.digest(), topology.list_operations(spec), vars(transform), precision, HAS_AVX512]
    modules = folding, nodes, inference_jobs, winograd_matrices
    sources = map(pathlib.Path, [__file__, *(str(module.__file__) for module in modules)])

    def build() -> bytes:
        return compile_program(folding.fold_checkpoint(checkpoint), precision).to_bytes()

    return Program.from_buffer(_CACHE.load_or_build(key, build, sources, is_mapped=True))


def compile_program(network: nodes.Graph, precision: str) -> Program:
    """Returns the program of a folded graph. `precision` is float32 or bfloat16."""
    first_conv = next(index for index, node in enumerate(network) if isinstance(node, nodes.Conv))
    body, classifier = network[first_conv - 1 : -2], network[-1]
    assert isinstance(classifier, nodes.Conv)
    compiler = _Compiler(body, max(_CHUNK_PIXELS // math.prod(body[0].shape[:2]), 1), dtypes.get_dtype(precision))
    return Program(
        compiler.passes,
        compiler.regions[body[0].name],
        compiler.regions[body[-1].name],
        compiler.memory_size,
        max(node.shape[2] for node in body),
        body[0].min_variance if isinstance(body[0], nodes.Standardize) else None,
        np.array([body[0].scale, body[0].shift] if isinstance(body[0], nodes.Affine) else [], np.float32),
        np.ascontiguousarray(classifier.kernel[0, 0].T),
        classifier.bias,
        compiler.tables.concatenate(),
        compiler.constants.concatenate(),
    )


class _Compiler:
    """Assigns the regions and creates the passes of `body`, from the normalized images to the last feature maps."""

    def __init__(self, body: nodes.Graph, image_count: int, dtype: np.dtype) -> None:
        self._body, self._image_count, self._dtype = body, image_count, dtype
        self._nodes = {node.name: node for node in body}
        self._consumers = nodes.map_consumers(body)
        self.tables, self.constants = _Arena(np.int64), _Arena(np.float32)
        self._fused = {node.name: node for node in body[1:] if isinstance(node, nodes.Affine) and self._can_fuse(node)}
        self.memory_size = 0
        self.regions = self._assign_regions()
        unfused = (node for node in body[1:] if node.name not in self._fused and not isinstance(node, nodes.Concat))
        self.passes = [Job._make(np.array(self._create_job(node)).tolist()) for node in unfused]

    def _assign_regions(self) -> dict[str, Region]:
        regions: dict[str, Region] = {}
        by_layout: dict[Any, Region] = {}
        for node in reversed(self._body):
            if node.name not in regions and node.name not in self._fused:
                pads = self._get_padding(node)
                # A padded tensor is read by the next node only, so all of one shape can share their memory.
                if pads == nodes.NO_PADS or (node.shape, pads) not in by_layout:
                    # A stride of a power of two would map a block's pixels to the same cache sets.
                    stride = node.shape[2] + _BLOCK_PADDING * (isinstance(node, nodes.Concat) and pads == nodes.NO_PADS)
                    by_layout[node.shape, pads] = Region(
                        self.memory_size, self._image_count, *node.shape[:2], stride, pads
                    )
                    self.memory_size += _get_padded_size(by_layout[node.shape, pads].size)
                regions[node.name] = by_layout[node.shape, pads]
            if isinstance(node, nodes.Concat):
                region = regions[node.name]
                for name in node.inputs:
                    regions[name] = region
                    region = dataclasses.replace(region, start=region.start + self._nodes[name].shape[2])
        return regions

    def _can_fuse(self, node: nodes.Affine) -> bool:
        match self._consumers[node.name]:
            case [nodes.Conv(side=1) | nodes.AveragePool()]:
                return True
        return False

    def _get_padding(self, node: nodes.Node) -> nodes.Pads:
        match self._consumers[node.name]:
            case [nodes.Conv() as conv]:
                extras = [-side % _choose_tile_side(conv, self._dtype) for side in node.shape[:2]]
                return tuple((before, after + extra) for (before, after), extra in zip(conv.pads, extras, strict=True))
        return nodes.NO_PADS

    def _create_job(self, node: nodes.Node) -> Job:
        affine = node if isinstance(node, nodes.Affine) else self._fused.get(node.inputs[0])
        source = self._nodes[(affine or node).inputs[0]]
        region, outputs = self.regions[source.name], self.regions[node.name].get_offsets(*np.indices(node.shape[:2]))
        if isinstance(node, nodes.Conv) and affine and _uses_sparse_product(node, self._dtype):
            is_used = node.kernel.any((0, 1, 3))  # the other channels are zeroed, and so skipped
            affine = dataclasses.replace(affine, scale=affine.scale * is_used, shift=affine.shift * is_used)
            job = self._create_sparse_job(node, region, outputs)
        elif isinstance(node, nodes.Conv):
            job = self._create_convolution_job(node, region, outputs)
        else:
            job = self._create_pool_job(node, region, outputs)
        coefficients = self.constants.add(np.stack([affine.scale, affine.shift])) if affine else -1
        return job._replace(input_width=source.shape[2], output_width=node.shape[2], coefficients=coefficients)

    def _create_pool_job(self, node: nodes.Node, region: Region, outputs: np.ndarray) -> Job:
        """`outputs` are the output pixels' offsets. An unfused normalization is an average pool of one pixel."""
        stride = 1 if isinstance(node, nodes.Affine) else 2
        is_max, window, pads = isinstance(node, nodes.MaxPool), np.arange(stride), nodes.NO_PADS
        if isinstance(node, nodes.MaxPool):
            window, pads = np.arange(3), node.pads
        rows, columns = (
            np.add.outer(np.arange(node.shape[axis]) * stride - pads[axis][0], window).clip(0, side - 1)
            for axis, side in enumerate((region.height, region.width))
        )
        inputs = region.get_offsets(rows[:, None, :, None], columns[None, :, None, :])
        offsets = self.tables.add(inputs), self.tables.add(outputs)
        return Job(MAX_POOL if is_max else AVERAGE_POOL, outputs.size, len(window) ** 2, *offsets)

    def _create_sparse_job(self, conv: nodes.Conv, region: Region, outputs: np.ndarray) -> Job:
        kernel = np.pad(conv.kernel[0, 0], [(0, -count % SPARSE_SIDE) for count in conv.kernel.shape[2:]])
        panels = kernel.reshape(len(kernel) // SPARSE_SIDE, SPARSE_SIDE, -1, SPARSE_SIDE).swapaxes(1, 2)
        inputs = region.get_offsets(*np.indices(conv.shape[:2]))
        job = Job(SPARSE, inputs.size, len(kernel), self.tables.add(inputs), self.tables.add(outputs))
        return job._replace(weights=self.constants.add(panels), bias=self.constants.add(conv.bias), relu=conv.relu)

    def _create_convolution_job(self, conv: nodes.Conv, region: Region, outputs: np.ndarray) -> Job:
        # The kernel is [points, runs, values, output channels], where the values of a run are contiguous in memory.
        kind, stride, kernel = CONVOLUTION, conv.stride, conv.kernel.reshape(1, conv.side, -1, conv.shape[2])
        if (tile_side := _choose_tile_side(conv, self._dtype)) > 1:
            kind, matrix = _WINOGRAD_VARIANTS[tile_side]
            kernel = np.tensordot(
                np.kron(matrix, matrix).astype(np.float32), conv.kernel.reshape(9, 1, *conv.kernel.shape[2:]), 1
            )
            stride, padding = tile_side, [(0, -side % tile_side) for side in conv.shape[:2]]
            outputs = np.pad(outputs, [(0, 0), *padding], constant_values=-1)
            outputs = outputs.reshape(len(outputs), -1, stride, outputs.shape[2] // stride, stride).swapaxes(2, 3)
        rows, columns = np.indices(outputs.shape[1:3]) * stride
        inputs = region.get_offsets(rows - conv.pads[0][0], columns - conv.pads[1][0])
        row_stride, word_size = region.row_stride, 4 // self._dtype.itemsize
        point_count, run_count, run_length, width = kernel.shape
        kernel = np.pad(kernel, [(0, 0), (0, 0), (0, -run_length % word_size), (0, -width % COLUMNS)])
        taps = np.add.outer(np.arange(run_count) * row_stride, np.arange(0, run_length, word_size)).ravel()
        kernel = kernel.reshape(point_count, len(taps), word_size, -1, COLUMNS // PRODUCT_COLUMNS, PRODUCT_COLUMNS)
        is_nonzero = kernel.any((0, 2, 3, 4, 5))
        packed = np.ascontiguousarray(kernel[:, is_nonzero].transpose(3, 0, 4, 1, 5, 2), self._dtype).ravel()
        job = Job(kind, inputs.size, is_nonzero.sum(), self.tables.add(inputs), self.tables.add(outputs))
        weights, bias = self.constants.add(packed.view(np.float32)), self.constants.add(conv.bias)
        taps_index = self.tables.add(taps[is_nonzero])
        return job._replace(taps=taps_index, weights=weights, bias=bias, relu=conv.relu, row_stride=row_stride)
