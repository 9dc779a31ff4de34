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

using Arguments = std::span<const c10::IValue>;

std::vector<at::Tensor> WrittenTensors(const c10::FunctionSchema& schema, Arguments arguments);
bool AnyTensor(Arguments arguments, bool (*test)(const at::Tensor&));
bool NeedsGradient(const at::Tensor& tensor);
// Autograd notices by these that a tensor which it saved has changed.
void BumpVersions(const c10::FunctionSchema& schema, Arguments arguments);
// Replaces the arguments on `stack` with the written ones that the operator returns.
void ReturnWritten(const Signature& signature, Stack& stack);
// Throws unless the schema writes to an argument, and returns nothing else.
void RequireWrittenResults(const c10::FunctionSchema& schema);

struct NamedKernelEntry {
  // Runs the kernel on the current stream of `device`, which must be the current one, and returns
  // null. Otherwise it has written nothing, and returns the reason.
  const char* Run(Arguments arguments, c10::Device device, const char* label) const;

  c10::FunctionSchema schema;
  decltype(TenonNamedKernel::run) function;
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_CALL_H_
