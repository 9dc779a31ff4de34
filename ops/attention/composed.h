// One block of attention, from matmuls and elementwise operators. It holds all the block's scores.
#ifndef TENON_OPS_ATTENTION_COMPOSED_H_
#define TENON_OPS_ATTENTION_COMPOSED_H_

#include "ops/attention/pass.h"

namespace tenon::attention {

// For float32 or float64, one sequence with keys, and dropout only as a mask.
void Compose(const Pass& block);

}  // namespace tenon::attention

#endif  // TENON_OPS_ATTENTION_COMPOSED_H_
