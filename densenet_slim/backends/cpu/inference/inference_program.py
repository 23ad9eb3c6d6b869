"""Compiles the folded graph for `inference_kernels`: a memory region for each tensor, and a job for each pass.

A dense block is one buffer, into which each layer writes its channels. Normalization and ReLU are fused into the next
convolution or pool. Input channels whose weights are all zero are omitted from a convolution's taps.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from densenet_slim.backends.cpu.inference import inference_jobs
from densenet_slim.backends.cpu.inference.inference_jobs import (
    AVERAGE_POOL,
    COLUMNS,
    CONVOLUTION,
    HAS_AVX512,
    MAX_POOL,
    SPARSE,
    SPARSE_SIDE,
    WINOGRAD_2,
    WINOGRAD_4,
    Job,
)
from densenet_slim.backends.cpu.winograd_matrices import F2_KERNEL, F4_KERNEL
from densenet_slim.graph import nodes

_WINOGRAD_VARIANTS = {2: (WINOGRAD_2, F2_KERNEL), 4: (WINOGRAD_4, F4_KERNEL)}  # by the side of an output tile
_MIN_SPARSE_WIDTH = SPARSE_SIDE  # with fewer output channels, the padding of a panel cancels the gain
_MIN_WINOGRAD_4_SIDE = 24  # smaller maps have too few tiles to repay the loading of 36 matrices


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


class Program:
    """The arguments of `inference_kernels.run_jobs`, and the layout of its `memory`.

    Attributes:
        jobs, tables, constants: The kernel's read-only arguments.
        memory_size, sums_size: The number of values in `memory` and in `sums`.
        input, output: The regions of the normalized images and of the last feature maps.
    """

    def __init__(self, body: nodes.Graph, image_count: int, dtype: np.dtype) -> None:
        """`body` runs from the normalized images to the last feature maps. `dtype` is float32 or bfloat16."""
        self._body, self._image_count, self._dtype = body, image_count, dtype
        self._nodes = {node.name: node for node in body}
        self._consumers = nodes.map_consumers(body)
        self._tables, self._constants = _Arena(np.int64), _Arena(np.float32)
        self._fused = {node.name: node for node in body[1:] if isinstance(node, nodes.Affine) and self._can_fuse(node)}
        self.memory_size = inference_jobs.get_scratch_size(max(node.shape[2] for node in body))
        self.sums_size = inference_jobs.get_sums_size(max(node.shape[2] for node in body))
        self._regions = self._assign_regions()
        self.input, self.output = self._regions[body[0].name], self._regions[body[-1].name]
        unfused = (node for node in body[1:] if node.name not in self._fused and not isinstance(node, nodes.Concat))
        self.jobs = np.array([self._create_job(node) for node in unfused], np.int64)
        self.tables, self.constants = self._tables.concatenate(), self._constants.concatenate()

    def _assign_regions(self) -> dict[str, Region]:
        regions: dict[str, Region] = {}
        by_layout: dict[Any, Region] = {}
        for node in reversed(self._body):
            if node.name not in regions and node.name not in self._fused:
                pads = self._get_padding(node)
                # A padded tensor is read by the next node only, so all of one shape can share their memory.
                if pads == nodes.NO_PADS or (node.shape, pads) not in by_layout:
                    by_layout[node.shape, pads] = Region(self.memory_size, self._image_count, *node.shape, pads)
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
        region, outputs = self._regions[source.name], self._regions[node.name].get_offsets(*np.indices(node.shape[:2]))
        if isinstance(node, nodes.Conv) and affine and _uses_sparse_product(node, self._dtype):
            is_used = node.kernel.any((0, 1, 3))  # the other channels are zeroed, and so skipped
            affine = dataclasses.replace(affine, scale=affine.scale * is_used, shift=affine.shift * is_used)
            job = self._create_sparse_job(node, region, outputs)
        elif isinstance(node, nodes.Conv):
            job = self._create_convolution_job(node, region, outputs)
        else:
            job = self._create_pool_job(node, region, outputs)
        coefficients = self._constants.add(np.stack([affine.scale, affine.shift])) if affine else -1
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
        offsets = self._tables.add(inputs), self._tables.add(outputs)
        return Job(MAX_POOL if is_max else AVERAGE_POOL, outputs.size, len(window) ** 2, *offsets)

    def _create_sparse_job(self, conv: nodes.Conv, region: Region, outputs: np.ndarray) -> Job:
        kernel = np.pad(conv.kernel[0, 0], [(0, -count % SPARSE_SIDE) for count in conv.kernel.shape[2:]])
        panels = kernel.reshape(len(kernel) // SPARSE_SIDE, SPARSE_SIDE, -1, SPARSE_SIDE).swapaxes(1, 2)
        inputs = region.get_offsets(*np.indices(conv.shape[:2]))
        job = Job(SPARSE, inputs.size, len(kernel), self._tables.add(inputs), self._tables.add(outputs))
        return job._replace(weights=self._constants.add(panels), bias=self._constants.add(conv.bias), relu=conv.relu)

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
        kernel = kernel.reshape(point_count, len(taps), word_size, -1, COLUMNS)
        is_nonzero = kernel.any((0, 2, 3, 4))
        packed = np.ascontiguousarray(kernel[:, is_nonzero].transpose(3, 0, 1, 4, 2), self._dtype).ravel()
        job = Job(kind, inputs.size, is_nonzero.sum(), self._tables.add(inputs), self._tables.add(outputs))
        weights, bias = self._constants.add(packed.view(np.float32)), self._constants.add(conv.bias)
        taps_index = self._tables.add(taps[is_nonzero])
        return job._replace(taps=taps_index, weights=weights, bias=bias, relu=conv.relu, row_stride=row_stride)
