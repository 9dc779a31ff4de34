// The table of elementwise operators, which serves their `_foreach_` forms too.
#ifndef TENON_OPS_PORTABLE_FORMULAS_H_
#define TENON_OPS_PORTABLE_FORMULAS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tenon::portable {

struct Pointwise {
  enum Trait : unsigned {
    kPromotes = 1,    // Its operands may differ in dtype.
    kToFloat = 2,     // Integers become the default floating dtype.
    kToBool = 4,      // The result is a bool.
    kTakesBool = 8,   // The formula for integers serves bools too.
    kDivides = 16,    // For integers, a y of 0 is an error.
    kListsOnly = 32,  // The ABI's elementwise kernel serves single tensors.
  };

  std::string_view family;
  // Names for the schema's arguments, in order. Those after a "|" take no part in type promotion,
  // and are 1 where the schema has none. One that may be None comes with a flag, `has_NAME`.
  std::string_view names;
  unsigned traits;
  // The result, for floating and for whole operands. Null leaves those to the next route.
  const char *floating, *whole = nullptr;
  // Whether ATen accepts the numbers after the "|". None is NaN.
  bool (*accepts)(const double* parameters) = nullptr;
};

std::span<const Pointwise> PointwiseTable();

struct Names {
  explicit Names(std::string_view names);

  std::vector<std::string> all;
  size_t operands;  // How many come before the "|".
};

}  // namespace tenon::portable

#endif  // TENON_OPS_PORTABLE_FORMULAS_H_
