// ATen's operators whose results have sizes that depend on the data, and so no meta kernel. For a
// named kernel that gives no shapes, the core finds the sizes first, with other operators.
#ifndef TENON_OPS_NAMED_DATA_SIZES_H_
#define TENON_OPS_NAMED_DATA_SIZES_H_

#include <optional>
#include <string_view>

#include "ops/named/arguments.h"

namespace tenon {

struct DataSizes {
  std::string_view op;  // The functional overload.
  // Meta tensors. Empty if the arguments are wrong, or their data do not matter.
  std::optional<Stack> (*find)(Arguments arguments);
  // Optional: makes what the kernel wrote into what torch promises.
  void (*finish)(Arguments arguments, Stack& results) = nullptr;
  // Set if the data matter only for some values of this argument. A kernel of ABI 1.0 that takes it
  // has served the other calls and never met those values, so only later minors get them.
  const char* deciding = nullptr;
};

// Null for any other operator.
const DataSizes* DataSizesOf(const c10::OperatorName& op);

}  // namespace tenon

#endif  // TENON_OPS_NAMED_DATA_SIZES_H_
