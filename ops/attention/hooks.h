// Two parts of torch give dropout its numbers in their own way, and know only the math backend's
// operators. These private operators let patches/torch/_attention.py do the same for fused ones.
#ifndef TENON_OPS_ATTENTION_HOOKS_H_
#define TENON_OPS_ATTENTION_HOOKS_H_

#include <ATen/core/Tensor.h>

#include <optional>

namespace tenon::attention {

// Inductor draws a seed for each dropout of a graph. tenon::_seeded_NAME is aten::NAME with that
// seed as its first argument, and this gives it during the call. Otherwise it is undefined.
const at::Tensor& InductorSeed();

// DTensor moves the generator to a place of each shard's own. tenon::_attend_subclass has no kernel
// until a patch gives it one.
bool CanAttendSubclass();
at::Tensor AttendSubclass(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& bias, double dropout_p, bool causal,
                          std::optional<double> scale);

}  // namespace tenon::attention

#endif  // TENON_OPS_ATTENTION_HOOKS_H_
