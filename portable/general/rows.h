// The general kernel that measures each row, and then maps its elements: softmax and the norms.
#ifndef TENON_PORTABLE_GENERAL_ROWS_H_
#define TENON_PORTABLE_GENERAL_ROWS_H_

#include <string_view>
#include <vector>

#include "portable/general/reduce.h"

namespace tenon::portable {

// A number for each row, which later formulas have under `name`.
struct Statistic {
  std::string_view name;
  Reducer reducer;                   // kSum or kMax
  std::string_view term;             // It may not store.
  std::string_view value = "total";  // Of `total`, and of operands that are the same along a row.
  View kept;                         // Optional, of the dtype that is computed in.
};

// out = expression, after one or two statistics. `kept` is out's shape with 1 along the rows. Where
// it suits a GPU, this is one launch, whose later passes find the row in the cache.
void MapRows(Call& call, TenonDtype compute, const View& out, const Dims& kept,
             const std::vector<Statistic>& statistics, std::string_view expression,
             Operands operands);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_ROWS_H_
