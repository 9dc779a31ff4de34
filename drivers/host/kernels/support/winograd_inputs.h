// Finds the values that Winograd's method would get wrong. Its transforms add terms that cancel
// later, and leave their rounding behind.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_INPUTS_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_INPUTS_H_

#include "drivers/common/tensor.h"
#include "tenon/driver.h"

namespace tenon::host {

struct Values {
  // All are far from overflow. The transforms would turn an infinity into NaN.
  bool moderate = false;
  // The other two rest on a sample. A masked weight's zeros would not hide their pixels entirely.
  bool has_many_zeros = false;
  // One is thousands of times its neighbours, and would reach taps that never cover it.
  bool has_outlier = false;
};

// An image with gaps cannot be read in one run, and does not count as moderate.
Values Survey(const TenonCore* core, const drivers::Tensor& images);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_WINOGRAD_INPUTS_H_
