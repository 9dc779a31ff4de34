// Some 16-bit calls touch a few rows of a large table, or treat each row of the logits alone. A
// float32 copy of the whole would cost far more time or memory than the call does.
#ifndef TENON_OPS_FALLBACK_WIDEN_IN_PARTS_H_
#define TENON_OPS_FALLBACK_WIDEN_IN_PARTS_H_

#include "ops/fallback/cpu_defects.h"

namespace tenon {

// Gives `run`, which widens what it gets, only the part that it needs at a time.
Workaround InPartsFor(const Signature& signature);

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_WIDEN_IN_PARTS_H_
