// Asks a driver's function of shapes, with sizes that are numbers or torch.compile's symbols.
#ifndef TENON_OPS_NAMED_SHAPES_H_
#define TENON_OPS_NAMED_SHAPES_H_

#include <c10/core/SymInt.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "ops/named/call.h"

namespace tenon {

struct Shape {
  c10::ScalarType dtype;
  std::optional<std::vector<c10::SymInt>> sizes;  // Empty while one of them is unknown.
};

// For each result of the schema, its tensors.
using Shapes = std::vector<std::vector<Shape>>;

// `unknown` is called for each size that depends on the data, and may have no answer yet. Returns
// null, or else the reason why the kernel cannot take the call.
const char* AskShapes(const NamedKernelEntry& kernel, Arguments arguments,
                      c10::function_ref<std::optional<c10::SymInt>()> unknown, Shapes& shapes);

// The schema's results, with the tensors that `make` gives, in order.
Stack MakeResults(const c10::FunctionSchema& schema, const Shapes& shapes,
                  c10::function_ref<at::Tensor(const Shape&)> make);

}  // namespace tenon

#endif  // TENON_OPS_NAMED_SHAPES_H_
