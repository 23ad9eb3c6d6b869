"""A sequence of kernel launches on named flat buffers, as plain data. Imports neither TensorFlow nor Triton."""

import dataclasses
from typing import NamedTuple


class KernelSpec(NamedTuple):
    """All that determines a kernel's code. `name` is `module.function` under `kernels/`."""

    name: str
    dtypes: tuple[str, ...]  # of its pointers, after `arguments`
    constants: tuple[tuple[str, float | str], ...]
    warp_count: int


@dataclasses.dataclass(frozen=True)
class Launch:
    """One call of a kernel. It changes the `outputs` among its `buffers` in place, or is the first to write them."""

    kernel: KernelSpec
    grid: tuple[int, ...]
    arguments: tuple[int, ...]
    buffers: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclasses.dataclass
class Program:
    """`buffers` holds each one's dtype and size. The caller supplies `inputs`, and receives `outputs`."""

    buffers: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)
    launches: list[Launch] = dataclasses.field(default_factory=list)
    inputs: list[str] = dataclasses.field(default_factory=list)
    outputs: list[str] = dataclasses.field(default_factory=list)

    def add_buffer(self, name: str, dtype: str, size: int) -> str:
        """Declares a buffer, and returns its name."""
        self.buffers[name] = dtype, max(size, 1)
        return name

    def add_launch(
        self,
        name: str,
        grid: tuple[int, ...],
        arguments: dict[str, int],
        inputs: list[str],
        outputs: list[str],
        warp_count: int = 4,
        **constants: float,
    ) -> None:
        """Appends a launch whose pointers are `inputs`, then `outputs`. `arguments` are its integers, by name."""
        buffers = (*inputs, *outputs)
        dtypes = tuple(self.buffers[buffer][0] for buffer in buffers)
        kernel = KernelSpec(name, dtypes, (("NAMES", ",".join(arguments)), *constants.items()), warp_count)
        self.launches.append(Launch(kernel, grid, tuple(map(int, arguments.values())) or (0,), buffers, tuple(outputs)))
