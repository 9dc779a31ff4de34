#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/adapter.h"
#include "ops/fallback/borrowed_memory.h"
#include "ops/kernel_call.h"
#include "ops/named/registration.h"
#include "ops/portable/table.h"
#include "ops/registration.h"
#include "ops/sleep.h"
#include "ops/stats.h"

namespace tenon {

void BindOps(pybind11::module_ module) {
  module.def("register", RegisterOperators);
  module.def("trace_named_kernels", [] {
    return TraceNamedKernels([] {
      const pybind11::gil_scoped_acquire gil;
      const auto fakes = pybind11::module_::import("torch_tenon._ops._fakes");
      return fakes.attr("new_size")().cast<c10::SymInt>();
    });
  });
  module.def("wrap_cpu_allocator", WrapCpuAllocator);
  module.def("adapters", [] {
    std::map<std::string, std::string> kernels;
    for (const auto& [op, entry] : Adapters()) kernels[op] = entry.needs.name;
    return kernels;
  });
  module.def("sleep", Sleep, pybind11::call_guard<pybind11::gil_scoped_release>());
  module.def("op_stats", OpCounter::Report);
  module.def("reset_op_stats", OpCounter::Reset);
  module.def("kernel_launches", KernelLaunches);
  module.def("portable_operators", PortableOperators);
  module.def("portable_counts", [] {
    const portable::Counts counts = portable::CountsSoFar();
    return std::map<std::string, int64_t>{{"launches", counts.launches},
                                          {"compiled", counts.compiled},
                                          {"loaded_from_disk", counts.loaded_from_disk},
                                          {"failed", counts.failed}};
  });
}

}  // namespace tenon
