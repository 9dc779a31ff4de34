"""The backend, as Inductor's scheduler sees it. It fuses by the rules that it has for GPUs."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.simd_kernel_features import DisableReduction, EnableReduction
from torch._inductor.scheduler import BaseSchedulerNode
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
    @classmethod
    def get_backend_features(cls, device: torch.device) -> OrderedSet[BackendFeature]:
        return OrderedSet([BackendFeature.FOREACH])

    def can_fuse(self, node1: BaseSchedulerNode, node2: BaseSchedulerNode) -> bool:
        if not (node1.is_foreach() or node2.is_foreach()):
            names = node1.used_buffer_names() | node2.used_buffer_names()
            tensors = len(names) - len(self._temporaries([*node1.get_nodes(), *node2.get_nodes()]))
            if 2 * tensors > _place(node1)[1].argument_words - _SPARE_WORDS:
                return False
        return bool(super().can_fuse(node1, node2))  # type: ignore[no-untyped-call]

    can_fuse_horizontal = can_fuse_vertical = can_fuse

    def codegen_node(self, node: Any) -> None:
        self._generate([node])

    def codegen_combo_kernel(self, combo_kernel_node: Any) -> None:
        self._generate(combo_kernel_node.get_subkernel_nodes())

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
        for step in self.generate_node_schedule(nodes, results, terms):  # type: ignore[no-untyped-call]
            if step is EnableReduction or step is DisableReduction:
                statements.begin_section(in_loop=step is EnableReduction)
            else:
                statements.add_node(step)
        if reduces:
            statements.begin_section(in_loop=False)
        unneeded = self._temporaries(nodes) - kernel.loaded
        V.graph.removed_buffers.update(sorted(unneeded))
        for section in kernel.sections:
            section.stores = [store for store in section.stores if store.buffer not in unneeded]
        kernel.sections = [
            each for each in kernel.sections if each.head or each.body or each.stores or not reduces
        ]
        return _program.finish(kernel, loops)

    def _generate(self, independent: Sequence[BaseSchedulerNode]) -> None:
        """Those that have the same code share launches."""
        alike = collections.defaultdict(list)
        for fused in independent:
            try:
                code, row = self._write(fused)
                alike[code].append((fused, row))
            except UnsupportedError as error:
                _operators.give_up(fused.get_nodes(), str(error))
            for node in fused.get_nodes():
                node.mark_run()
        for code, members in alike.items():
            nodes = [node for fused, _ in members for node in fused.get_nodes()]
            self._launch(code, [row for _, row in members], nodes)
        self.free_buffers_in_scheduler()

    def _launch(
        self, code: _program.Code, rows: Sequence[_program.Row], nodes: Sequence[BaseSchedulerNode]
    ) -> None:
        wrapper, device = V.graph.wrapper_code, _place(nodes[0])[0].index
        count = min(len(rows), code.most_rows)
        source, faults = code.source(count), list(code.faults)
        key = repr((source, faults))
        if key not in wrapper.src_to_kernel:
            # The name is that of the kernel in the profiler, in op_stats and in its errors.
            label = get_fused_kernel_name(nodes, "original_aten").rstrip("_")
            if not _native.PortableKernel(label, source, faults).compile(device):
                _operators.give_up(nodes, "the driver's compiler rejected it")
            name = wrapper.src_to_kernel[key] = f"portable_{label}_{wrapper.next_kernel_suffix()}"
            definition = f"tenon_kernel({label!r}, '''\n{source}\n''', {faults!r})"
            wrapper.define_kernel(name, definition, gpu=False)
        for first in range(0, len(rows), count):
            batch = rows[first : first + count]
            wrapper.writeline(_program.call(wrapper.src_to_kernel[key], device, batch, count))
