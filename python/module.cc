// The extension module: one submodule a subject.
#include <pybind11/pybind11.h>

#include "device/bindings.h"
#include "distributed/bindings.h"
#include "ops/bindings.h"

PYBIND11_MODULE(_C, module) {
  tenon::BindDevice(module.def_submodule("device"));
  tenon::BindOps(module.def_submodule("ops"));
  tenon::BindDistributed(module.def_submodule("distributed"));
}
