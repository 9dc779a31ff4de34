// Runs a call of a CPU kernel in a wider dtype, and rounds its results once.
//
// That is the default for 16-bit floats: widen_rules.h has the exceptions. It also gives the device
// the few other dtypes for which only CUDA has a kernel.
#ifndef TENON_OPS_FALLBACK_WIDEN_H_
#define TENON_OPS_FALLBACK_WIDEN_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

#include "ops/fallback/widen_rules.h"
#include "ops/signature.h"

namespace tenon {

// `run` replaces the arguments on `stack` with the results. This does too, but may give `run` wider
// copies of them.
void RunWidenedIfNeeded(const c10::OperatorHandle& op, const Signature& signature,
                        const WidenRule& rule, Stack& stack, c10::function_ref<void()> run);

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_WIDEN_H_
