// The extension module: one submodule a subject.
#include <pybind11/pybind11.h>

#include "compile/bindings.h"
#include "device/bindings.h"
#include "distributed/bindings.h"
#include "ops/bindings.h"
#include "profiler/kineto.h"
#include "profiler/timers.h"
#include "rpc/bindings.h"

PYBIND11_MODULE(_C, module) {
  tenon::BindDevice(module.def_submodule("device"));
  tenon::BindOps(module.def_submodule("ops"));
  tenon::BindDistributed(module.def_submodule("distributed"));
  tenon::BindCompile(module.def_submodule("compile"));
  tenon::BindRpc(module.def_submodule("rpc"));
  module.def("register_profiler", [] {
    tenon::RegisterWithKineto();
    tenon::RegisterTimers();
  });
}
