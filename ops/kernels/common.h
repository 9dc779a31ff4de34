// What the adapters share.
//
// Adapters of structured operators first call at::meta::NAME_outf, which makes ATen's own checks
// and gives `out` its shape and strides without running a kernel. One that needs several launches
// writes nothing that the call also reads until the last, since the driver may decline any of them.
#ifndef TENON_OPS_KERNELS_COMMON_H_
#define TENON_OPS_KERNELS_COMMON_H_

#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <optional>
#include <tuple>
#include <vector>

#include "ops/adapter.h"
#include "ops/kernel_call.h"

namespace tenon {

using at::Scalar;
using at::ScalarType;
using at::Tensor;
using Integers = std::vector<int64_t>;
using Two = std::tuple<Tensor, Tensor>;
using Three = std::tuple<Tensor, Tensor, Tensor>;

// Sets of the dtypes that the ABI has.
enum Dtypes : unsigned {
  kBools = 1,
  kIntegers = 2,
  kFloats = 4,
  kComplexes = 8,
  kBits = kBools | kIntegers,
  kOrdered = kIntegers | kFloats,
  kNumbers = kOrdered | kComplexes,
  kReals = kBools | kOrdered,
  kAnyDtype = kReals | kComplexes,
};
bool IsIn(ScalarType dtype, Dtypes dtypes);
// Whether ATen converts `value` to `dtype` without complaint.
bool Fits(const Scalar& value, ScalarType dtype);

inline bool IsAbsentOr(const Tensor& tensor, at::IntArrayRef shape, ScalarType dtype) {
  return !tensor.defined() || (tensor.sizes() == shape && tensor.dtype() == dtype);
}
inline bool IsAbsentOrOneFloat(const Tensor& tensor) {
  return !tensor.defined() || (tensor.numel() == 1 && tensor.dtype() == at::kFloat);
}

// Whether the bytes that they span are apart. True if `in` is undefined.
bool Apart(const Tensor& out, const Tensor& in);
bool SameView(const Tensor& a, const Tensor& b);
// Whether `out` may be a kernel's result: it overlaps neither itself nor an input.
bool Writable(const Tensor& out, at::TensorList inputs = {});

// An operand. A 0-dim CPU tensor is sent as a constant.
struct Input {
  Input(Tensor tensor) : tensor(std::move(tensor)) {}
  Input(const Scalar& constant) : constant(constant) {}

  Tensor tensor;
  std::optional<Scalar> constant;
};
using Inputs = std::initializer_list<Input>;

// These launch one kernel, and return false if it cannot run. An undefined operand stands for an
// earlier step that could not.
bool Fill(const Tensor& out, const Scalar& start, const std::optional<Scalar>& step = {});
// Broadcasts the inputs to `out`, and computes as ATen does for a common dtype of `dtype`.
bool Map(int op, ScalarType dtype, const Tensor& out, Inputs inputs,
         const std::optional<Scalar>& alpha = {});
// Map into a temporary, which is undefined if that fails.
inline Tensor Mapped(int op, ScalarType dtype, const Tensor& temporary, Inputs inputs) {
  return Map(op, dtype, temporary, inputs) ? temporary : Tensor();
}
// start, start + step, ... as int64 on the device of `like`, or undefined.
Tensor Ramp(const Tensor& like, int64_t count, int64_t start, int64_t step);

inline Tensor NewTensor(const Tensor& like, at::IntArrayRef shape, ScalarType dtype) {
  return like.new_empty(shape, like.options().dtype(dtype));
}

// Undefined unless it is `wanted`.
Tensor NewIf(bool wanted, const Tensor& like,
             at::MemoryFormat format = at::MemoryFormat::Contiguous);
// The input of a sum into `out`, or undefined if no kernel takes the pair of dtypes.
Tensor ConvertedFor(const Tensor& out, const Tensor& in);

// Adds the adapters that need one kernel, from a static initialiser.
struct AdapterTable {
  AdapterTable(KernelId needs, std::initializer_list<std::pair<const char*, Adapter>> table) {
    for (const auto& [op, adapter] : table) AddAdapter(op, needs, adapter);
  }
};

}  // namespace tenon

#endif  // TENON_OPS_KERNELS_COMMON_H_
