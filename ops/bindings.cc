#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "ops/adapter.h"
#include "ops/fallback/borrowed_memory.h"
#include "ops/kernel_call.h"
#include "ops/registration.h"
#include "ops/stats.h"

namespace tenon {

void BindOps(pybind11::module_ module) {
  module.def("register", RegisterOperators);
  module.def("wrap_cpu_allocator", WrapCpuAllocator);
  module.def("adapters", [] {
    std::map<std::string, std::string> kernels;
    for (const auto& [op, entry] : Adapters()) kernels[op] = entry.needs.name;
    return kernels;
  });
  module.def("op_stats", OpCounter::Report);
  module.def("reset_op_stats", OpCounter::Reset);
  module.def("kernel_launches", KernelLaunches);
}

}  // namespace tenon
