#ifndef TENON_OPS_BINDINGS_H_
#define TENON_OPS_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace tenon {

void BindOps(pybind11::module_ module);

}  // namespace tenon

#endif  // TENON_OPS_BINDINGS_H_
