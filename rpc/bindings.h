#ifndef TENON_RPC_BINDINGS_H_
#define TENON_RPC_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace tenon {

void BindRpc(pybind11::module_ module);

}  // namespace tenon

#endif  // TENON_RPC_BINDINGS_H_
