#ifndef TENON_COMPILE_BINDINGS_H_
#define TENON_COMPILE_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace tenon {

void BindCompile(pybind11::module_ module);

}  // namespace tenon

#endif  // TENON_COMPILE_BINDINGS_H_
