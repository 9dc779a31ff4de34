// What an operator's results will be, from its kernel for the meta device, which also makes ATen's
// checks of the arguments. Many such kernels are slow Python, so answers are remembered.
#ifndef TENON_OPS_RESULT_SHAPES_H_
#define TENON_OPS_RESULT_SHAPES_H_

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "ops/signature.h"

namespace tenon {

// Meta tensors, or lists of them.
struct Inferred {
  Stack results;
  Stack written;  // The arguments that the operator writes, as it leaves them.
};

// Empty if the arguments are wrong, or the shapes depend on their values.
std::optional<Inferred> InferResults(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments);

class ResultShapes {
 public:
  explicit ResultShapes(c10::OperatorHandle op) : op_(std::move(op)) {}

  // The arguments that the operator writes, or else its results, as InferResults gives them.
  std::optional<Stack> For(std::span<const c10::IValue> arguments);

 private:
  c10::OperatorHandle op_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::optional<Stack>> known_;
};

}  // namespace tenon

#endif  // TENON_OPS_RESULT_SHAPES_H_
