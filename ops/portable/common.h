// What the portable adapters share. They keep the rules of ops/adapter.h, and leave ATen's errors
// to the next route by declining whatever is unusual.
#ifndef TENON_OPS_PORTABLE_COMMON_H_
#define TENON_OPS_PORTABLE_COMMON_H_

#include <functional>
#include <optional>
#include <string_view>
#include <tuple>

#include "ops/kernels/common.h"
#include "ops/portable/table.h"
#include "portable/general/lines.h"
#include "portable/general/map.h"
#include "portable/general/reduce.h"

namespace tenon::portable {

using Maybe = std::optional<Tensor>;
using Plan = std::function<void(Call&)>;

// Queues the launches that `plan` adds, on the device of the tensors that they write. False if it
// declines, which touches nothing.
bool Run(at::TensorList written, const Plan& plan);

// The same for new results: a tensor, or a tuple in which some may be undefined.
template <typename Results>
std::optional<Results> Made(const Results& results, const Plan& plan) {
  bool ran = false;
  if constexpr (std::is_same_v<Results, Tensor>) {
    ran = Run({results}, plan);
  } else {
    ran = std::apply([&](const auto&... each) { return Run({each...}, plan); }, results);
  }
  return ran ? std::optional(results) : std::nullopt;
}

// ---- For a plan. These decline a tensor or dtype that the kernels cannot take.

// Absent for an undefined tensor.
View ViewOf(const Tensor& tensor);
// With at least one dimension.
inline View LineOf(const Tensor& tensor) {
  return tensor.dim() == 0 ? Unsqueezed(ViewOf(tensor), 0) : ViewOf(tensor);
}
TenonDtype DtypeOf(ScalarType dtype);
// The dtype of arithmetic on a tensor.
inline TenonDtype Wide(const Tensor& tensor) { return Wide(DtypeOf(tensor.scalar_type())); }
Dims DimsOf(at::IntArrayRef numbers);

Operand Number(std::string_view name, const Scalar& value);
// A CPU tensor has no dimensions, and goes as a number.
Operand In(std::string_view name, const Tensor& tensor);
inline Operand Ref(std::string_view name, const Tensor& tensor) {
  return Ref(name, ViewOf(tensor));
}
inline void Zero(Call& call, const View& out) { Compute(call, TENON_INT64, Bits(out), "0", {}); }

// ---- For an adapter

inline bool Is(const Tensor& tensor, Dtypes dtypes) {
  return tensor.defined() && !tensor.is_cpu() && IsIn(tensor.scalar_type(), dtypes);
}
// Whether both are on the device, with one dtype and one shape.
inline bool Alike(const Tensor& a, const Tensor& b) {
  return a.defined() && b.defined() && !a.is_cpu() && !b.is_cpu() && a.dtype() == b.dtype() &&
         a.sizes() == b.sizes();
}
inline Tensor NewTensor(const Tensor& like, at::IntArrayRef shape, at::MemoryFormat format) {
  return like.new_empty({0}).resize_(shape, format);
}
using tenon::NewTensor;
// A tensor on the device of `like`, for a result that an at::meta function has described.
inline Tensor NewAs(const Tensor& like, const Tensor& meta) {
  return like.new_empty_strided(meta.sizes(), meta.strides(), like.options().dtype(meta.dtype()));
}
// Each operand of `out`, which may share its memory only element for element.
inline Tensor ApartFrom(const Tensor& out, const Tensor& in) {
  return Apart(out, in) || SameView(out, in) ? in : in.clone();
}
// For `count` places from a list of one, or of `count`, numbers that are each at least `least`.
// They are the last of the three, and the others are `filler`.
std::optional<Triple> Spatial(const Integers& given, int64_t count, int64_t least, int64_t filler);
// With dimensions of size 1 before its last `count`, so that it has three such.
View WithThree(View view, int64_t count);

}  // namespace tenon::portable

#endif  // TENON_OPS_PORTABLE_COMMON_H_
