// Map and Reduce over many tensors, in a few launches.
#ifndef TENON_PORTABLE_GENERAL_LISTS_H_
#define TENON_PORTABLE_GENERAL_LISTS_H_

#include <vector>

#include "portable/general/reduce.h"

namespace tenon::portable {

// Map for each row, over the shape of its first operand. A row has views and numbers, under the
// same names as every other row. A view among the `shared` operands has one element. Rows may run
// at the same time.
void MapLists(Call& call, TenonDtype compute, const Code& code, const Operands& shared,
              const std::vector<Operands>& rows);

// Reduces all of each input, which the term knows as `x`, to the one element of its `out`. The
// reduction is not indexed.
void ReduceLists(Call& call, TenonDtype compute, const Reduction& reduction, const Operands& shared,
                 const std::vector<View>& inputs, const std::vector<View>& outs);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_LISTS_H_
