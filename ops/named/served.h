// Offers a named kernel the calls of an operator that others define, and prepares their results.
#ifndef TENON_OPS_NAMED_SERVED_H_
#define TENON_OPS_NAMED_SERVED_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

#include "ops/named/data_sizes.h"
#include "ops/named/match.h"
#include "ops/result_shapes.h"
#include "ops/stats.h"

namespace tenon {

// How an operator stands to the one that the kernel names.
enum class Form : uint8_t { kItself, kFunctional, kInPlace };

// Whether the core has a way to learn the results of this ATen operator.
bool CanFindResults(const c10::OperatorHandle& op);

class ServedOperator {
 public:
  // `model` is the operator to ask for shapes. It takes the first arguments of `op`, or all.
  // `decomposes` says that autograd follows the parts of the operator's composite kernel.
  ServedOperator(const c10::OperatorHandle& op, Form form, Match match,
                 const c10::OperatorHandle& model, bool decomposes);

  // `next` runs a call that the kernel does not.
  void Run(const c10::OperatorHandle& op, Stack& stack, c10::function_ref<void()> next);

 private:
  enum class Outcome : uint8_t { kServed, kPassed, kResultsUnknown };

  Outcome Serve(const c10::OperatorHandle& op, Stack& stack);

  Signature signature_;
  OpCounter& counter_;
  Form form_;
  bool decomposes_, is_aten_;
  Match match_;
  bool needs_models_;
  size_t model_arguments_;
  const DataSizes* data_sizes_;
  bool counts_;  // Whether the kernel gets the calls whose sizes are found from the data.
  ResultShapes shapes_;
  std::atomic<bool> warned_;
};

// What the driver's user is told of a kernel that is left out.
void WarnUnused(std::string_view schema, std::string_view reason);

inline constexpr const char* kResultsUnknown =
    "torch cannot tell the sizes of its results beforehand. Give it a function of shapes, in the "
    "operators extension.";

}  // namespace tenon

#endif  // TENON_OPS_NAMED_SERVED_H_
