#ifndef TENON_OPS_COMPOSITE_ATTENTION_SUPPORT_H_
#define TENON_OPS_COMPOSITE_ATTENTION_SUPPORT_H_

#include <ATen/core/TensorBase.h>

#include <optional>

namespace tenon {

// Whether the driver says that it would decline this fused attention, or a gradient that is needed,
// which would then be staged. The tensors may be fake or subclasses. `mask` may be undefined.
bool AttentionWouldBeStaged(const at::TensorBase& query, const at::TensorBase& key,
                            const at::TensorBase& value, const at::TensorBase& mask, bool causal,
                            std::optional<double> scale);

}  // namespace tenon

#endif  // TENON_OPS_COMPOSITE_ATTENTION_SUPPORT_H_
