"""The launches of a block's backward pass: two for a layer, and more for one with very many outputs."""

from densenet_slim.backends.cuda.block import (
    FLOAT,
    Block,
    ProgramBuilder,
    divide_up,
    pad_channels,
    round_up_to_power_of_two,
)
from densenet_slim.backends.cuda.program import Program

_POOL_PROGRAMS = 792
_FINALIZE_PROGRAMS, _FINALIZE_ROWS, _FINALIZE_COLUMNS = 264, 128, 32


def build_backward_program(block: Block) -> Program:
    """Returns the program from the gradient of `output` to those of `images` and of the packed weights.

    It reads the forward program's outputs, with `output` holding that gradient. `corrections` must hold zeros.
    """
    return _BackwardBuilder(block).build_program()


class _BackwardBuilder(ProgramBuilder):
    def build_program(self) -> Program:
        program, last = self.program, len(self.block.layers) - 1
        for source in self.sources:
            self.add_image(f"{source.name}_gradient", source.stride)
        self._add_finalization(last, self._add_pool(last), 0)
        for index in reversed(range(last)):
            self._add_finalization(index, *self._add_convolution(index))
        program.inputs = ["output", "argmax", "kernels", "moments", "coefficients", "statistics", "corrections"]
        program.inputs += dict.fromkeys(source.name for source in self.sources)
        program.outputs = ["map_gradient0", "kernel_gradient", "affine_gradient"]
        return program

    def _add_pool(self, index: int) -> int:
        """Returns the number of partial sums for each channel."""
        constants = self.get_pool_constants()
        chunk_count = divide_up(self.stride, constants["COLUMNS"])
        split_count = min(divide_up(_POOL_PROGRAMS, chunk_count), divide_up(self.pixels, constants["ROWS"]))
        self.program.add_launch(
            "backward.backpropagate_pool",
            (chunk_count, split_count),
            {"norm_offset": self.block.norm_offsets[index]},
            [self.features, "output", "argmax", "coefficients", "moments"],
            [
                f"{self.features}_gradient",
                self.program.add_buffer(f"sums{index}", FLOAT, split_count * 2 * self.stride),
            ],
            PIXELS=self.pixels,
            **constants,
        )
        return split_count

    def _add_convolution(self, index: int) -> tuple[int, int]:
        """Returns the numbers of partial sums for each channel, and for each weight."""
        block, layer, source = self.block, self.block.layers[index], self.sources[index]
        tiling, upstream_stride = self.choose_tiling(True, layer), pad_channels(layer.output_count)
        chunk_count, tile_count = divide_up(layer.channel_count, tiling.columns), divide_up(self.pixels, tiling.rows)
        split_count = divide_up(tile_count, divide_up(tile_count, max(tiling.program_count // chunk_count, 1)))
        first_outputs = range(0, upstream_stride, tiling.depth)
        sum_count, kernel_size = (
            split_count * len(first_outputs),
            block.kernel_offsets[index + 1] - block.kernel_offsets[index],
        )
        sums = self.program.add_buffer(f"sums{index}", FLOAT, sum_count * 2 * source.stride)
        partials = self.program.add_buffer(f"kernel_partials{index}", FLOAT, split_count * kernel_size)
        for part, first_output in enumerate(first_outputs):
            self.program.add_launch(
                "backward.backpropagate_convolution",
                (chunk_count, split_count),
                self.get_layer_arguments(index) | {"first_sum": part * split_count},
                [source.name, f"map_gradient{index + 1}", "kernels", "coefficients", "moments"],
                [f"{source.name}_gradient", sums, partials],
                FIRST_OUTPUT=first_output,
                STRIDE=source.stride,
                UPSTREAM_STRIDE=upstream_stride,
                ACCUMULATE=source.name == self.features or part > 0,
                COLUMNS=tiling.columns,
                DEPTH=min(tiling.depth, round_up_to_power_of_two(upstream_stride - first_output)),
                **self.get_convolution_constants(layer, tiling),
            )
        return sum_count, split_count

    def _add_finalization(self, index: int, sum_count: int, split_count: int) -> None:
        block, layer, source = self.block, self.block.layers[index], self.sources[index]
        map_stride = pad_channels(source.new_channel_count) if index else source.new_channel_count
        map_chunks = divide_up(map_stride, _FINALIZE_COLUMNS)
        row_splits = min(divide_up(_FINALIZE_PROGRAMS, map_chunks), divide_up(self.pixels, _FINALIZE_ROWS))
        kernel_size = block.kernel_offsets[index + 1] - block.kernel_offsets[index]
        program_count = row_splits * map_chunks + divide_up(layer.channel_count, _FINALIZE_COLUMNS)
        arguments = self.get_layer_arguments(index) | {"sum_count": sum_count, "row_splits": row_splits}
        arguments |= {"kernel_size": kernel_size, "split_count": split_count}
        partials = f"kernel_partials{index}" if kernel_size else f"sums{index}"
        self.program.add_launch(
            "backward.finalize_gradients",
            (program_count + divide_up(kernel_size, _FINALIZE_ROWS),),
            arguments,
            [source.name, f"{source.name}_gradient", f"sums{index}", partials, "coefficients", "moments", "statistics"],
            ["corrections", "affine_gradient", "kernel_gradient", self.add_image(f"map_gradient{index}", map_stride)],
            warp_count=8,
            EPSILON=layer.epsilon,
            PIXELS=self.pixels,
            STRIDE=source.stride,
            MAP_CHANNELS=source.new_channel_count,
            MAP_STRIDE=map_stride,
            ALIGNMENT=self.alignment,
            KERNEL_ALIGNMENT=self.kernel_alignment,
            ROWS=_FINALIZE_ROWS,
            COLUMNS=_FINALIZE_COLUMNS,
        )
