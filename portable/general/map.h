// The general kernel that runs a piece of code once for each element of a shape.
#ifndef TENON_PORTABLE_GENERAL_MAP_H_
#define TENON_PORTABLE_GENERAL_MAP_H_

#include "portable/general/operand.h"
#include "portable/general/views.h"

namespace tenon::portable {

// Elements run in no particular order. `cost` is the work for one, in loads, roughly.
void Map(Call& call, TenonDtype compute, const Dims& shape, const Code& code,
         const Operands& operands, int64_t cost = 1);

// out = expression. `out` may be one of the operands.
void Compute(Call& call, TenonDtype compute, const View& out, std::string_view expression,
             Operands operands);

// Broadcasts `in`, and converts it as the table's `cast` does.
void Copy(Call& call, const View& out, const View& in);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_MAP_H_
