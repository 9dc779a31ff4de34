// The core's side of include/tenon/handles.h.
#ifndef TENON_CUSTOM_ACCESS_H_
#define TENON_CUSTOM_ACCESS_H_

#include <ATen/core/TensorBase.h>

#include <string>

namespace tenon {

// Call it once.
void RegisterHandles();

// Empty if the tensor's values lie in device memory where its strides say. Otherwise it is the rest
// of a sentence that starts with the tensor.
std::string WhyNoBuffer(const at::TensorBase& tensor);

}  // namespace tenon

#endif  // TENON_CUSTOM_ACCESS_H_
