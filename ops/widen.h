// CUDA has kernels for dtypes that the CPU lacks, such as 16-bit FFTs and 3-D pooling. Libraries
// assume them of any other device, so those calls run in a wider dtype.
#ifndef TENON_OPS_WIDEN_H_
#define TENON_OPS_WIDEN_H_

#include <c10/util/FunctionRef.h>

#include "ops/signature.h"

namespace tenon {

// `run` replaces the arguments on `stack` with the results. If it has no kernel for their dtype and
// CUDA would, it runs on wider copies and the results are converted back.
void RunWidenedIfNeeded(const Signature& signature, Stack& stack, c10::function_ref<void()> run);

}  // namespace tenon

#endif  // TENON_OPS_WIDEN_H_
