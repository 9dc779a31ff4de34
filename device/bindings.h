#ifndef TENON_DEVICE_BINDINGS_H_
#define TENON_DEVICE_BINDINGS_H_

#include <pybind11/pybind11.h>

namespace tenon {

void BindDevice(pybind11::module_ module);

}  // namespace tenon

#endif  // TENON_DEVICE_BINDINGS_H_
