// Reads and writes the elements of a tensor of any dtype, as dense vectors of a compute type.
// Kernels work on those copies, so none of them knows about strides or dtypes.
#ifndef TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_
#define TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "drivers/common/tensor.h"
#include "drivers/sim/kernels/support/arithmetic.h"
#include "tenon/driver.h"

namespace tenon::sim {

using drivers::Dims;

// A tensor whose `data` is the host's own address of the first element.
struct View : drivers::Tensor {
  static View Dense(void* data, TenonDtype dtype, int64_t count) {
    return {{data, dtype, {count}, {1}}};
  }

  // MovedLast, for a `dim` that the core sent.
  View WithLast(int dim) const;

  // Calls visit(first, step in bytes, length) on the runs that make up `length` elements from
  // `begin`. Here and below, elements are numbered in row-major order.
  void Walk(int64_t begin, int64_t length,
            const std::function<void(std::byte*, int64_t, int64_t)>& visit) const;

  template <typename T>
  std::vector<T> Read(int64_t begin, int64_t length) const;
  template <typename T = double>
  std::vector<T> Read() const {
    return Read<T>(0, count());
  }
  // Does nothing to a tensor that was left out.
  template <typename T>
  void Write(const std::vector<T>& values, int64_t begin = 0) const;
  // The same, with no conversion.
  std::vector<std::byte> ReadBytes(int64_t begin, int64_t length) const;
  void WriteBytes(const std::vector<std::byte>& bytes, int64_t begin) const;
};

// Elements of `view` as they are after a conversion to `dtype`.
template <typename T>
std::vector<T> ReadAs(TenonDtype dtype, const View& view, int64_t begin, int64_t length) {
  if (view.dtype == dtype) return view.Read<T>(begin, length);
  std::vector<std::byte> bytes(length * ElementSize(dtype));
  const View converted = View::Dense(bytes.data(), dtype, length);
  WithComputeType(view.dtype, [&]<typename S>(S) { converted.Write(view.Read<S>(begin, length)); });
  return converted.Read<T>();
}

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_KERNELS_SUPPORT_VIEW_H_
