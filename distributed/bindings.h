#ifndef TENON_DISTRIBUTED_BINDINGS_H_
#define TENON_DISTRIBUTED_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace tenon {

void BindDistributed(pybind11::module_ module);

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_BINDINGS_H_
