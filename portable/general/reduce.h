// The general kernel that combines a formula's values along some dimensions.
#ifndef TENON_PORTABLE_GENERAL_REDUCE_H_
#define TENON_PORTABLE_GENERAL_REDUCE_H_

#include "portable/general/operand.h"

namespace tenon::portable {

// As math.cl numbers them. An extreme is NaN if any term is.
enum class Reducer { kSum = 1, kProduct, kMax, kMin, kLogSumExp };

inline Operand DefineReducer(Reducer reducer) {
  return Define("REDUCER", static_cast<int64_t>(reducer));
}

struct Reduction {
  Reducer reducer;
  std::string_view term;  // Evaluated once for each element, so it may also store.
  // Runs once for each result, with `total`, and with the operands that are the same for all its
  // terms.
  std::string_view finish = "put(out, 0, total);";
  // For an extreme: `finish` also has `best`, the least value of the operand `index` among the
  // terms that attain it.
  bool indexed = false;
};

// `kept` is `shape` with 1 in the reduced dimensions. The order of the terms follows from the
// shapes and the device alone, and no item adds more than a few hundred in a row.
void Reduce(Call& call, TenonDtype compute, const Dims& shape, const Dims& kept,
            const Reduction& reduction, const Operands& operands);

// The same into new scratch memory of the shape `kept`, which the code knows as `out`.
View Reduced(Call& call, TenonDtype compute, const Dims& shape, const Dims& kept,
             const Reduction& reduction, Operands operands);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_REDUCE_H_
