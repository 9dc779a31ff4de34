"""Gathers kernels that need nothing of each other, and writes the launches that they share."""

import itertools

from torch._inductor.scheduler import BaseSchedulerNode, NopKernelSchedulerNode, Scheduler
from torch._inductor.utils import get_fused_kernel_name
from torch._inductor.virtualized import V

from torch_tenon._C import compile as _native

from . import _operators
from ._program import Code, Program, Row
from ._target import UnsupportedError, target_of_node

# A kernel that waits keeps its inputs in memory.
_MOST_CALLS_WAITED = 4


class Launches:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        nodes = [each for each in scheduler.nodes if not isinstance(each, NopKernelSchedulerNode)]
        self._following: dict[BaseSchedulerNode | None, BaseSchedulerNode]
        self._following = dict(itertools.pairwise(nodes))
        self._needed = {
            name for each in nodes for name in each.ancestors - each.get_operation_names()
        }
        self._kernels: dict[Code, list[Row]] = {}
        self._operations: set[str] = set()
        self._held_buffers: set[str] = set()
        self._calls_waited = 0
        self._waits_during: BaseSchedulerNode | None = None

    def add(self, code: Code, row: Row) -> None:
        self._kernels.setdefault(code, []).append(row)
        self._operations.update(row.node.get_operation_names())

    def is_due(self) -> bool:
        """Whether to flush before the next node. The scheduler frees buffers only then."""
        current = self._scheduler.current_node
        following, self._waits_during = self._following.get(current), None
        if not (current and following and self._operations.isdisjoint(following.ancestors)):
            return True
        if not following.is_extern():
            return False
        # What only the caller needs, such as a bias's gradient, can wait for the next kernel.
        if (
            self._operations.isdisjoint(self._needed)
            and self._calls_waited < _MOST_CALLS_WAITED
            and following.get_device() == current.get_device()
        ):
            self._waits_during = following
            self._calls_waited += 1
        return True

    def flush(self) -> None:
        rows = [row for alike in self._kernels.values() for row in alike]
        if rows and self._waits_during:
            names = (name for row in rows for name in row.node.used_or_aliased_buffer_names())
            used = {self._scheduler.mutation_real_name.get(name, name) for name in names}
            for freed in (self._scheduler.buffer_names_to_free, self._waits_during.last_usage):
                self._held_buffers |= used.intersection(freed)
                freed.difference_update(used)
            return
        for program in (
            Program.covering(target_of_node(rows[0].node), self._kernels) if rows else ()
        ):
            _write_launch(program)
        self._scheduler.buffer_names_to_free.update(sorted(self._held_buffers))
        self._kernels, self._operations, self._held_buffers = {}, set(), set()
        self._calls_waited = 0


def _write_launch(program: Program) -> None:
    wrapper = V.graph.wrapper_code
    nodes = [node for row in program.rows for node in row.node.get_nodes()]
    device = nodes[0].get_device()
    assert device is not None
    source, faults = program.source(), program.faults
    key = repr((source, faults))
    if key not in wrapper.src_to_kernel:
        # Its name in the profiler, in op_stats and in its errors
        label = get_fused_kernel_name(nodes, "original_aten").rstrip("_")
        if not _native.PortableKernel(label, source, faults).compile(device.index):
            _operators.give_up(nodes, UnsupportedError("the driver's compiler rejected it"))
        name = wrapper.src_to_kernel[key] = f"portable_{label}_{wrapper.next_kernel_suffix()}"
        definition = f"tenon_kernel({label!r}, '''\n{source}\n''', {faults!r})"
        wrapper.define_kernel(name, definition, gpu=False)
    wrapper.writeline(f"{wrapper.src_to_kernel[key]}({device.index}, {program.arguments()})")
