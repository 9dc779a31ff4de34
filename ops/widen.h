// CUDA has 16-bit kernels for operators that the CPU has only in 32 bits, such as FFTs and 3-D
// pooling. Libraries assume them of any other device, so those calls run widened.
#ifndef TENON_OPS_WIDEN_H_
#define TENON_OPS_WIDEN_H_

#include <c10/util/FunctionRef.h>

#include "ops/signature.h"

namespace tenon {

// `run` replaces the CPU arguments on `stack` with the results. If it has no kernel for their
// 16-bit dtype, it runs again in 32 bits and the results are rounded back.
void RunWidenedIfNeeded(const Signature& signature, Stack& stack, c10::function_ref<void()> run);

}  // namespace tenon

#endif  // TENON_OPS_WIDEN_H_
