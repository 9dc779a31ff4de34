"""The backend, as Inductor's scheduler sees it."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.simd_kernel_features import DisableReduction, EnableReduction
from torch._inductor.scheduler import (
    BaseSchedulerNode,
    ForeachKernelSchedulerNode,
    NopKernelSchedulerNode,
    Scheduler,
)
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from torch_tenon._C import compile as _native

from . import _loops, _operators, _program
from ._kernel import Kernel
from ._statements import Statements
from ._target import Target, UnsupportedError, target_of

# Those of a kernel's words that are not for its tensors
_SPARE_WORDS = 24


def _place(node: BaseSchedulerNode) -> tuple[torch.device, Target]:
    device = node.get_device()
    assert device is not None
    target = target_of(device.index)
    assert target is not None
    return device, target


class Scheduling(SIMDScheduling):
    """Only a subclass of that one is given the lists of `_foreach_*` operators."""

    def __init__(self, scheduler: Scheduler | None) -> None:
        super().__init__(scheduler)
        self._pending: dict[_program.Code, list[_program.Row]] = {}
        self._pending_names: set[str] = set()

    @classmethod
    def get_backend_features(cls, device: torch.device) -> OrderedSet[BackendFeature]:
        return OrderedSet([BackendFeature.FOREACH])

    def can_fuse(self, node1: Any, node2: Any) -> bool:
        if node1.is_foreach() or node2.is_foreach():
            return ForeachKernelSchedulerNode.can_fuse(node1, node2)
        first, second = sorted((node1, node2), key=lambda node: not node.is_reduction())
        (_, (results, terms)), (_, sizes) = first.group, second.group
        # An elementwise node can run once for each result of a reduction, or once for each term.
        if sizes not in ((results, terms), (results, 1), (results * terms, 1)):
            return False
        temporaries = self._temporaries([*node1.get_nodes(), *node2.get_nodes()])
        tensors = len(node1.used_buffer_names() | node2.used_buffer_names()) - len(temporaries)
        return 2 * tensors <= _place(node1)[1].argument_words - _SPARE_WORDS

    can_fuse_horizontal = can_fuse_vertical = can_fuse

    def codegen_node(self, node: Any) -> None:
        self._pending_names.update(node.get_operation_names())
        for fused in node.get_subkernel_nodes() if node.is_foreach() else [node]:
            try:
                code, row = self._write(fused)
                self._pending.setdefault(code, []).append(row)
            except UnsupportedError as error:
                _operators.give_up(fused.get_nodes(), error)
            for each in fused.get_nodes():
                each.mark_run()

    def codegen_combo_kernel(self, combo_kernel_node: Any) -> None:
        self.codegen_node(combo_kernel_node)

    @functools.cached_property
    def _following(self) -> dict[BaseSchedulerNode | None, BaseSchedulerNode]:
        assert self.scheduler is not None
        working = [
            each for each in self.scheduler.nodes if not isinstance(each, NopKernelSchedulerNode)
        ]
        return dict(itertools.pairwise(working))

    def ready_to_flush(self) -> bool:
        """Neighbours that need nothing of each other share a launch. Buffers are freed after it."""
        following = self._following.get(V.graph.scheduler.current_node)
        return (
            following is None
            or following.is_extern()
            or not self._pending_names.isdisjoint(following.ancestors)
        )

    def flush(self) -> None:
        for rows in list(self._pending.values())[:1]:
            for program in _program.Program.covering(_place(rows[0].node)[1], self._pending):
                self._launch(program)
        self._pending.clear()
        self._pending_names.clear()

    def codegen_sync(self) -> None:
        V.graph.wrapper_code.writeline(V.graph.device_ops.synchronize())

    def _temporaries(self, nodes: Sequence[BaseSchedulerNode]) -> set[str]:
        """The buffers that only these nodes use."""
        assert self.scheduler is not None
        removable, names = (
            self.scheduler.can_buffer_be_removed_through_fusion,
            OrderedSet(node.get_name() for node in nodes),
        )
        return {
            name for node in nodes for name in node.get_buffer_names() if removable(name, names)
        }

    def _write(self, fused: BaseSchedulerNode) -> tuple[_program.Code, _program.Row]:
        nodes: list[Any] = list(fused.get_nodes())
        device, target = _place(fused)
        _, (results, terms) = max(nodes, key=lambda node: node.is_reduction()).group
        kernel = Kernel(target, results, terms)
        loops = _loops.choose(kernel, nodes)
        statements = Statements(kernel, loops, device)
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

    def _launch(self, program: _program.Program) -> None:
        wrapper = V.graph.wrapper_code
        nodes = [node for row in program.rows for node in row.node.get_nodes()]
        device = _place(nodes[0])[0].index
        source, faults = program.source(), program.faults
        key = repr((source, faults))
        if key not in wrapper.src_to_kernel:
            # Its name in the profiler, in op_stats and in its errors
            label = get_fused_kernel_name(nodes, "original_aten").rstrip("_")
            if not _native.PortableKernel(label, source, faults).compile(device):
                _operators.give_up(nodes, UnsupportedError("the driver's compiler rejected it"))
            name = wrapper.src_to_kernel[key] = f"portable_{label}_{wrapper.next_kernel_suffix()}"
            definition = f"tenon_kernel({label!r}, '''\n{source}\n''', {faults!r})"
            wrapper.define_kernel(name, definition, gpu=False)
        wrapper.writeline(f"{wrapper.src_to_kernel[key]}({device}, {program.arguments()})")
