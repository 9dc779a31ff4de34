// One call of a kernel that the driver names by schema. docs/writing-a-driver.md says how each type
// of argument arrives.
#ifndef TENON_OPS_NAMED_CALL_H_
#define TENON_OPS_NAMED_CALL_H_

#include <ATen/core/Tensor.h>
#include <tenon/driver.h>

#include <span>
#include <vector>

#include "ops/signature.h"

namespace tenon {

inline bool Writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

std::vector<at::Tensor> WrittenTensors(const c10::FunctionSchema& schema,
                                       std::span<const c10::IValue> arguments);

struct NamedKernelEntry {
  // Runs the kernel on the current stream of `device`, which must be the current one, and returns
  // null. Otherwise it has written nothing, and returns the reason.
  const char* Run(std::span<const c10::IValue> arguments, c10::Device device,
                  const char* label) const;

  c10::FunctionSchema schema;
  decltype(TenonNamedKernel::run) function;
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_CALL_H_
