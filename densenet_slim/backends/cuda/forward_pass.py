"""The launches of a block's forward pass: two for a layer that uses the batch's statistics, and one otherwise."""

from densenet_slim.backends.cuda.block import (
    FLOAT,
    Block,
    ProgramBuilder,
    divide_up,
    pad_channels,
    round_up_to_power_of_two,
)
from densenet_slim.backends.cuda.program import Program

_INPUT_ROWS, _INPUT_COLUMNS = 128, 64
_COEFFICIENT_ROWS, _COEFFICIENT_COLUMNS = 256, 8


def build_forward_program(block: Block) -> Program:
    """Returns the program from `images` and the packed weights to `output`, and to all that the backward pass reads.

    `moments` and `coefficients` must hold those of the fixed layers, and `statistics` zeros.
    """
    return _ForwardBuilder(block).build_program()


class _ForwardBuilder(ProgramBuilder):
    def build_program(self) -> Program:
        block, program = self.block, self.program
        tile_size = self._add_input()
        for index, layer in enumerate(block.layers):
            if self._needs_statistics(index):
                self._add_coefficients(index, tile_size)
            if layer.output_count:
                tile_size = self._add_convolution(index)
            else:
                constants, pixel_count = self.get_pool_constants(), program.buffers["output"][1] // self.stride
                grid = divide_up(pixel_count, constants["ROWS"]), divide_up(self.stride, constants["COLUMNS"])
                program.add_launch(
                    "forward.normalize_and_pool",
                    grid,
                    {"norm_offset": block.norm_offsets[index]},
                    [self.features, "coefficients"],
                    ["output", "argmax"],
                    OUTPUT_PIXELS=pixel_count,
                    **constants,
                )
        program.inputs = ["images", "kernels", "affine", "moments", "coefficients", "statistics"]
        program.outputs = ["output", "argmax", "moments", "coefficients", "statistics"]
        program.outputs += dict.fromkeys(source.name for source in self.sources if source.name != "images")
        return program

    def _needs_statistics(self, index: int) -> bool:
        """Whether any layer needs the batch statistics of the map that layer `index` is first to read."""
        readers = zip(self.block.layers[index:], self.sources[index:], strict=False)
        return any(not layer.is_fixed and source.name == self.sources[index].name for layer, source in readers)

    def _add_partials(self, index: int, tile_size: int) -> tuple[str, dict[str, int]]:
        """Declares the tile moments of the map that layer `index` is first to read, and returns their constants too."""
        stride = pad_channels(self.sources[index].new_channel_count)
        name = self.program.add_buffer(f"partials{index}", FLOAT, divide_up(self.pixels, tile_size) * 2 * stride)
        return name, {"PARTIAL_STRIDE": stride, "MEASURE": self._needs_statistics(index)}

    def _add_input(self) -> int:
        images = self.add_image("images", self.block.input_channels)
        partials, constants = self._add_partials(0, _INPUT_ROWS)
        if self.is_copied or constants["MEASURE"]:
            features = self.features if self.is_copied else self.program.add_buffer("unused", self.block.dtype, 1)
            self.program.add_launch(
                "forward.copy_input",
                (divide_up(self.pixels, _INPUT_ROWS), divide_up(self.stride, _INPUT_COLUMNS)),
                {},
                [images],
                [features, partials],
                PIXELS=self.pixels,
                CHANNELS=self.block.input_channels,
                STRIDE=self.stride,
                COPY=self.is_copied,
                ROWS=_INPUT_ROWS,
                COLUMNS=_INPUT_COLUMNS,
                **constants,
            )
        return _INPUT_ROWS

    def _add_coefficients(self, index: int, tile_size: int) -> None:
        layer, source = self.block.layers[index], self.sources[index]
        arguments = self.get_layer_arguments(index) | {
            "first_new": layer.channel_count - source.new_channel_count,
            "stride": source.stride,
            "pixel_count": self.pixels,
            "tile_size": tile_size,
            "partial_stride": pad_channels(source.new_channel_count),
        }
        self.program.add_launch(
            "forward.compute_coefficients",
            (divide_up(layer.channel_count, _COEFFICIENT_COLUMNS),),
            arguments,
            [f"partials{index}", "affine"],
            ["statistics", "moments", "coefficients"],
            EPSILON=layer.epsilon,
            ROWS=_COEFFICIENT_ROWS,
            COLUMNS=_COEFFICIENT_COLUMNS,
        )

    def _add_convolution(self, index: int) -> int:
        """Returns the pixels that each of its tiles writes."""
        block, layer, (source, destination) = self.block, self.block.layers[index], self.sources[index : index + 2]
        tiling = self.choose_tiling(False, layer)
        tile_size = tiling.rows - layer.side + 1
        columns = min(tiling.columns, round_up_to_power_of_two(pad_channels(layer.output_count)))
        partials, constants = self._add_partials(index + 1, tile_size)
        first_output = 0
        if not layer.is_bottleneck:
            first_output = block.input_channels + sum(
                each.output_count for each in block.layers[:index] if not each.is_bottleneck
            )
        self.program.add_launch(
            "forward.convolve",
            (divide_up(self.pixels, tile_size), divide_up(layer.output_count, columns)),
            self.get_layer_arguments(index) | {"first_output": first_output},
            [source.name, "kernels", "coefficients"],
            [destination.name, partials],
            STORED_OUTPUTS=destination.stride if layer.is_bottleneck else layer.output_count,
            SOURCE_STRIDE=source.stride,
            DESTINATION_STRIDE=destination.stride,
            ALIGNMENT=self.alignment,
            COLUMNS=columns,
            DEPTH=tiling.depth,
            **constants,
            **self.get_convolution_constants(layer, tiling),
        )
        return tile_size
