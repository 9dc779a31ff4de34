"""The backend, as Inductor's scheduler sees it."""

import functools
from collections.abc import Sequence
from typing import Any

from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.simd_kernel_features import DisableReduction, EnableReduction
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from . import _loops, _operators, _program
from ._kernel import Kernel
from ._launches import Launches
from ._statements import Statements
from ._target import UnsupportedError, target_of_node

# Those of a kernel's words that are not for its tensors
_SPARE_WORDS = 24


class Scheduling(SIMDScheduling):
    """It does not claim Inductor's FOREACH feature, with which the tensors of one list can be
    written before they are read. Their kernels share launches as any others do.
    """

    @functools.cached_property
    def _launches(self) -> Launches:
        assert self.scheduler is not None
        return Launches(self.scheduler)

    def can_fuse(self, node1: Any, node2: Any) -> bool:
        first, second = sorted((node1, node2), key=lambda node: not node.is_reduction())
        (_, (results, terms)), (_, sizes) = first.group, second.group
        # An elementwise node can run once for each result of a reduction, or once for each term.
        if sizes not in ((results, terms), (results, 1), (results * terms, 1)):
            return False
        temporaries = self._temporaries([*node1.get_nodes(), *node2.get_nodes()])
        tensors = len(node1.used_buffer_names() | node2.used_buffer_names()) - len(temporaries)
        return 2 * tensors <= target_of_node(node1).argument_words - _SPARE_WORDS

    can_fuse_horizontal = can_fuse_vertical = can_fuse

    def codegen_node(self, node: Any) -> None:
        try:
            self._launches.add(*self._write(node))
        except UnsupportedError as error:
            _operators.give_up(node.get_nodes(), error)
        for each in node.get_nodes():
            each.mark_run()

    def ready_to_flush(self) -> bool:
        return self._launches.is_due()

    def flush(self) -> None:
        self._launches.flush()

    def codegen_sync(self) -> None:
        V.graph.wrapper_code.writeline(V.graph.device_ops.synchronize())

    def _temporaries(self, nodes: Sequence[BaseSchedulerNode]) -> set[str]:
        """The buffers that only these nodes use."""
        assert self.scheduler is not None
        is_removable = self.scheduler.can_buffer_be_removed_through_fusion
        fused = OrderedSet(node.get_name() for node in nodes)
        names = (name for node in nodes for name in node.get_buffer_names())
        return {name for name in names if is_removable(name, fused)}

    def _write(self, fused: BaseSchedulerNode) -> tuple[_program.Code, _program.Row]:
        nodes: list[Any] = list(fused.get_nodes())
        _, (results, terms) = max(nodes, key=lambda node: node.is_reduction()).group
        kernel = Kernel(target_of_node(fused), results, terms)
        loops = _loops.choose(kernel, nodes)
        statements = Statements(kernel, loops, nodes[0].get_device())
        reduces = any(node.is_reduction() for node in nodes)
        statements.begin_section(in_loop=reduces)
        for step in self.generate_node_schedule(nodes, results, terms):
            if step is EnableReduction or step is DisableReduction:
                statements.begin_section(in_loop=step is EnableReduction)
                continue
            try:
                statements.add_node(step)
            except UnsupportedError as error:
                _operators.give_up([step], error)
        if reduces:
            statements.begin_section(in_loop=False)
        unneeded = self._temporaries(nodes) - kernel.loaded
        V.graph.removed_buffers.update(sorted(unneeded))
        for section in kernel.sections:
            section.stores = [store for store in section.stores if store.buffer not in unneeded]
        kernel.sections = [
            each for each in kernel.sections if each.head or each.body or each.stores or not reduces
        ]
        return _program.finish(fused, kernel, loops)
