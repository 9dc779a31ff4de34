// Some of the CPU's kernels give wrong numbers, and no error, for calls that CUDA's get right.
#ifndef TENON_OPS_FALLBACK_CPU_DEFECTS_H_
#define TENON_OPS_FALLBACK_CPU_DEFECTS_H_

#include <c10/util/FunctionRef.h>

#include <span>
#include <string_view>

#include "ops/signature.h"

namespace tenon {

// `run` replaces the CPU arguments on `stack` with the results. This does too, but gives `run` only
// what it computes rightly.
using Workaround = void (*)(const Signature& signature, Stack& stack,
                            c10::function_ref<void()> run);

struct WorkaroundRow {
  std::string_view op;
  Workaround workaround;
};
// For an operator that `table` lacks, it only calls `run`.
Workaround FindWorkaround(std::span<const WorkaroundRow> table, std::string_view op);

Workaround WorkaroundFor(const Signature& signature);

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_CPU_DEFECTS_H_
