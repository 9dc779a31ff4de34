// The driver's kernels, compiled for the CPU.
#include "tests/cuda/emulated/grid.h"

// NOLINTBEGIN(bugprone-suspicious-include)
#include "drivers/cuda/collectives/message_length.cu"
#include "drivers/cuda/kernels/attention.cu"
#include "drivers/cuda/kernels/convolution.cu"
#include "drivers/cuda/kernels/elementwise.cu"
#include "drivers/cuda/kernels/fill.cu"
#include "drivers/cuda/kernels/gather.cu"
#include "drivers/cuda/kernels/loss.cu"
#include "drivers/cuda/kernels/matmul.cu"
#include "drivers/cuda/kernels/norm.cu"
#include "drivers/cuda/kernels/optimizer_step.cu"
#include "drivers/cuda/kernels/random.cu"
#include "drivers/cuda/kernels/reduce.cu"
#include "drivers/cuda/kernels/scan.cu"
#include "drivers/cuda/kernels/scatter.cu"
#include "drivers/cuda/kernels/softmax.cu"
#include "drivers/cuda/kernels/support/copy_bits.cu"
#include "drivers/cuda/kernels/unscale.cu"
// NOLINTEND(bugprone-suspicious-include)
