// Which operators may keep 16-bit floats on the CPU's kernels, and what dtypes the others return.
//
// Those kernels often add in 16 bits, and grid_sample's computes addresses in them. So an operator
// that is not listed here runs in float32: forgetting one costs time, and never a wrong number.
#ifndef TENON_OPS_FALLBACK_WIDEN_RULES_H_
#define TENON_OPS_FALLBACK_WIDEN_RULES_H_

#include <span>
#include <string_view>

#include "ops/signature.h"

namespace tenon {

class WidenRule {
 public:
  explicit WidenRule(const Signature& signature);

  // Whether the CPU's own 16-bit kernel serves this call.
  bool Keeps16Bits(const Signature& signature, std::span<const c10::IValue> arguments) const;
  // Whether it is enough to widen the call's vectors, which are its parameters and statistics.
  bool KeepsImages(const Signature& signature, std::span<const c10::IValue> arguments) const;

  // For an operator that mixes 16 bits with float32, as a norm does with its statistics: for each
  // result, the argument whose dtype it has, or "" for float32. Empty for other operators.
  std::span<const std::string_view> result_dtypes() const { return result_dtypes_; }

 private:
  enum class Kind { kUnknown, kNeedsItsDtype, kExact, kRoundsOnce, kConvolution, kBatchNorm };

  Kind kind_ = Kind::kUnknown;
  int accumulate_ = -1, alpha_ = -1;  // Positions of those arguments.
  std::span<const std::string_view> result_dtypes_;
};

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_WIDEN_RULES_H_
