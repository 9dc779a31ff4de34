// The borrowed and staged routes: an operator's CPU kernel, run on a mirror of its arguments.
#ifndef TENON_OPS_FALLBACK_CPU_ROUTE_H_
#define TENON_OPS_FALLBACK_CPU_ROUTE_H_

#include <c10/util/FunctionRef.h>

#include "device/stream/stream.h"
#include "ops/signature.h"
#include "ops/stats.h"

namespace tenon {

// Replaces the arguments on `stack` with the results. `run` does the same for CPU tensors.
void RunOnCpu(const Signature& signature, OpCounter& counter, Stream stream, Stack& stack,
              c10::function_ref<void()> run);

}  // namespace tenon

#endif  // TENON_OPS_FALLBACK_CPU_ROUTE_H_
