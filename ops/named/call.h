// One call of a kernel that the driver names by schema, in TenonKernels.named or in the operators
// extension.
#ifndef TENON_OPS_NAMED_CALL_H_
#define TENON_OPS_NAMED_CALL_H_

#include <tenon/ext/operators.h>

#include <vector>

#include "ops/named/arguments.h"

namespace tenon {

inline constexpr const char* kDeclined = "the driver declined these arguments";
inline constexpr const char* kUndescribable =
    "the driver ABI cannot describe an argument's type, dtype or rank";

std::vector<at::Tensor> WrittenTensors(const c10::FunctionSchema& schema, Arguments arguments);
bool AnyTensor(Arguments arguments, bool (*test)(const at::Tensor&));
bool NeedsGradient(const at::Tensor& tensor);
// Autograd notices by these that a tensor which it saved has changed.
void BumpVersions(const c10::FunctionSchema& schema, Arguments arguments);
// Replaces the arguments on `stack` with `results`, or else with the written ones that it returns.
void Return(const Signature& signature, Stack& stack, Stack results = {});
// Whether it returns new tensors, and nothing else.
bool ReturnsNew(const c10::FunctionSchema& schema);
// Whether it writes to an argument, and returns nothing else.
bool ReturnsWritten(const c10::FunctionSchema& schema);
// New tensors like the meta tensors in `models`.
Stack AllocateLike(const Stack& models, c10::Device device);

struct NamedKernelEntry {
  // Runs the kernel on the current stream of `device`, which must be the current one, and returns
  // null. Otherwise it has written nothing, and returns the reason. `results` are the new tensors
  // that the schema returns: the caller allocates them, unless the kernel gives their shapes.
  const char* Run(Arguments arguments, Stack& results, c10::Device device, const char* label) const;

  bool gives_shapes() const { return extended.shapes != nullptr; }

  c10::FunctionSchema schema;
  // It has one of these two.
  decltype(TenonNamedKernel::run) plain = nullptr;
  TenonOperator extended{};
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_CALL_H_
