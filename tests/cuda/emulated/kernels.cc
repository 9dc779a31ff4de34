// The driver's kernels, compiled for the CPU.
#include "tests/cuda/emulated/grid.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "drivers/cuda/kernels/attention.cu"
#include "drivers/cuda/kernels/convolution.cu"
#include "drivers/cuda/kernels/elementwise.cu"
#include "drivers/cuda/kernels/norm.cu"
#include "drivers/cuda/kernels/optimizer_step.cu"
#include "drivers/cuda/kernels/random.cu"
#include "drivers/cuda/kernels/reduce.cu"
#include "drivers/cuda/kernels/scatter.cu"
// NOLINTEND(bugprone-suspicious-include)
