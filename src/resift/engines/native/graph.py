"""The traced computation: nodes that each run one kernel, and the fusion of element-wise nodes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from resift.engines.native.kernels.base import MAX_OPERANDS, Kernel
from resift.engines.native.kernels.elementwise import Elementwise
from resift.engines.native.kernels.linear import Linear


@dataclass(frozen=True, eq=False)
class Tensor:
    size: int
    """Channels."""
    pooled: bool
    """Whether it has a vector per sequence, and not per token."""


@dataclass(frozen=True)
class Slice:
    """A tensor from one of its channels on."""

    tensor: Tensor
    first_channel: int


@dataclass(frozen=True)
class Binding:
    """An array given with each call, with `row_size` words per token or, if `pooled`, per sequence."""

    name: str
    row_size: int = 1
    pooled: bool = False


type Operand = Tensor | Slice | Binding | NDArray[Any]


@dataclass(frozen=True, eq=False)
class Node:
    kernel: Kernel
    output: Tensor | Slice | Binding
    inputs: tuple[Operand, ...]

    def list_tensors(self) -> list[Tensor]:
        """Those that it writes or reads, the output first."""
        operands = (self.output, *self.inputs)
        tensors = (operand.tensor if isinstance(operand, Slice) else operand for operand in operands)
        return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


def fuse_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Fold each element-wise node into the node that produces its input, if nothing else reads that."""
    use_counts = Counter(tensor for node in nodes for tensor in node.list_tensors())
    fused: dict[Node, None] = {}
    producers: dict[int, Node] = {}
    for node in nodes:
        if isinstance(node.kernel, Elementwise):
            # `add` and `multiply` commute, so either operand's producer can take the step.
            for source, *others in (node.inputs, node.inputs[::-1]):
                producer = producers.get(id(source))
                if (
                    producer
                    and isinstance(producer.kernel, Elementwise | Linear)
                    and use_counts[producer.list_tensors()[0]] == 2
                    and 1 + len(producer.inputs) + len(others) <= MAX_OPERANDS
                ):
                    del fused[producer]
                    kernel = replace(producer.kernel, steps=producer.kernel.steps + node.kernel.steps)
                    node = Node(kernel, node.output, (*producer.inputs, *others))
                    break
        fused[node] = None
        producers[id(node.output)] = node
    return list(fused)
