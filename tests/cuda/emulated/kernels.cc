// The driver's kernels, compiled for the CPU.
#include "tests/cuda/emulated/grid.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "drivers/cuda/kernels/attention.cu"
#include "drivers/cuda/kernels/indexing.cu"
#include "drivers/cuda/kernels/optimizers.cu"
#include "drivers/cuda/kernels/pointwise.cu"
#include "drivers/cuda/kernels/products.cu"
#include "drivers/cuda/kernels/random.cu"
#include "drivers/cuda/kernels/reduce.cu"
#include "drivers/cuda/kernels/rows.cu"
// NOLINTEND(bugprone-suspicious-include)
