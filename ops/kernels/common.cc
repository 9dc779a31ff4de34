#include "ops/kernels/common.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <array>

#include "device/driver/dtypes.h"
#include "ops/tensors.h"

namespace tenon {
namespace {

// With a 16-bit common dtype each operand is rounded to it, except for a condition and, as on CUDA,
// a number in arithmetic.
bool StaysWide(int op, size_t position, const Input& input) {
  const bool single = input.constant.has_value() || input.tensor.numel() == 1;
  const bool arithmetic = op == TENON_ADD || op == TENON_MUL || op == TENON_DIV ||
                          op == TENON_LERP || op == TENON_ADDCMUL || op == TENON_ADDCDIV;
  return (arithmetic && single) || (op == TENON_WHERE && position == 0);
}

Input Prepared(Input input, const Tensor& out, std::optional<ScalarType> rounding) {
  if (input.tensor.defined() && input.tensor.is_cpu()) input = input.tensor.item();
  if (input.constant.has_value()) {
    if (!rounding.has_value()) return input;
    const auto value = static_cast<float>(input.constant->toDouble());
    return Scalar(rounding == at::kHalf ? float{at::Half(value)} : float{at::BFloat16(value)});
  }
  const Tensor tensor = rounding.has_value() ? input.tensor.to(*rounding) : input.tensor;
  // Interleaved views of one storage are fine for ATen, but a kernel cannot be told that they are.
  return Apart(out, tensor) || SameView(out, tensor) ? tensor : tensor.clone();
}

const TenonTensor* Broadcast(KernelCall& call, const Tensor& tensor, at::IntArrayRef shape) {
  at::DimVector strides(shape.size(), 0);
  for (int64_t back = 1; back <= tensor.dim(); ++back) {
    if (tensor.size(-back) != 1) strides[shape.size() - back] = tensor.stride(-back);
  }
  return call.Reshaped(call.In(tensor), shape, strides);
}

}  // namespace

bool IsIn(ScalarType dtype, Dtypes dtypes) {
  if (!ToDriverDtype(dtype).has_value()) return false;
  if (dtype == at::kBool) return (dtypes & kBools) != 0;
  if (at::isComplexType(dtype)) return (dtypes & kComplexes) != 0;
  return (dtypes & (at::isFloatingType(dtype) ? kFloats : kIntegers)) != 0;
}

bool Fits(const Scalar& value, ScalarType dtype) {
  if (!IsIn(dtype, value.isComplex() ? kComplexes : kAnyDtype) || value.type() == at::kUInt64) {
    return false;
  }
  if (dtype == at::kBool) return true;
  return AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, at::toRealValueType(dtype), "", [&] {
    if (value.isIntegral(/*includeBool=*/true)) return !c10::overflows<scalar_t>(value.toLong());
    const c10::complex<double> number = value.toComplexDouble();
    return !c10::overflows<scalar_t>(number.real()) && !c10::overflows<scalar_t>(number.imag());
  });
}

bool Apart(const Tensor& out, const Tensor& in) {
  if (!in.defined() || !out.is_alias_of(in)) return true;
  const Span a = SpanOf(out), b = SpanOf(in);
  return a.end <= b.begin || b.end <= a.begin;
}

bool SameView(const Tensor& a, const Tensor& b) {
  return a.is_alias_of(b) && a.dtype() == b.dtype() && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() && a.strides() == b.strides();
}

bool Writable(const Tensor& out, at::TensorList inputs) {
  if (!std::ranges::all_of(inputs, [&](const Tensor& in) { return Apart(out, in); })) return false;
  if (out.is_non_overlapping_and_dense()) return true;
  c10::SmallVector<std::pair<int64_t, int64_t>, 8> dims;
  for (int64_t d = 0; d < out.dim(); ++d) {
    if (out.size(d) > 1) dims.emplace_back(out.stride(d), out.size(d));
  }
  std::ranges::sort(dims);
  int64_t reach = 0;
  for (const auto& [stride, size] : dims) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

bool Fill(const Tensor& out, const Scalar& start, const std::optional<Scalar>& step) {
  if (out.numel() == 0) return true;
  KernelCall call(out.device());
  const ScalarType dtype = out.scalar_type();
  return Writable(out) &&
         call.Run(&TenonKernels::fill, {.out = call.Out(out),
                                        .start = call.Constant(start, dtype),
                                        .step = step ? call.Constant(*step, dtype) : nullptr});
}

Tensor Ramp(const Tensor& like, int64_t count, int64_t start, int64_t step) {
  const Tensor ramp = NewTensor(like, {count}, at::kLong);
  return Fill(ramp, start, step) ? ramp : Tensor();
}

bool Map(int op, ScalarType dtype, const Tensor& out, Inputs inputs,
         const std::optional<Scalar>& alpha) {
  const auto missing = [](const Input& in) { return !in.tensor.defined() && !in.constant; };
  if (std::ranges::any_of(inputs, missing) || !IsIn(dtype, kAnyDtype)) return false;
  if (out.numel() == 0) return true;
  if (!Writable(out)) return false;
  // The kernel would convert from float32 to out's dtype, and so skip the rounding to `dtype`.
  if (at::isReducedFloatingType(dtype) && out.dtype() != dtype && out.dtype() != at::kBool) {
    const Tensor narrow = NewTensor(out, out.sizes(), dtype);
    if (!Map(op, dtype, narrow, inputs, alpha)) return false;
    out.copy_(narrow);
    return true;
  }
  KernelCall call(out.device());
  const TenonTensor* result = call.Out(out);
  c10::SmallVector<Input, 3> prepared;
  std::array<const TenonOperand*, 3> operands{};
  for (const Input& given : inputs) {
    const size_t position = prepared.size();
    const bool rounds = at::isReducedFloatingType(dtype) && !StaysWide(op, position, given);
    const Input& input =
        prepared.emplace_back(Prepared(given, out, rounds ? std::optional(dtype) : std::nullopt));
    operands[position] = call.Keep(TenonOperand{
        .size = sizeof(TenonOperand),
        .tensor = input.constant ? nullptr : Broadcast(call, input.tensor, out.sizes()),
        .constant = input.constant ? call.Constant(*input.constant, dtype) : nullptr});
  }
  return call.Run(
      &TenonKernels::elementwise,
      {.op = op,
       .compute = *ToDriverDtype(at::toOpMathType(dtype)),
       .out = result,
       .x = operands[0],
       .y = operands[1],
       .z = operands[2],
       .alpha = alpha.has_value() && !alpha->equal(1) ? call.Constant(*alpha, dtype) : nullptr});
}

Tensor NewIf(bool wanted, const Tensor& like, at::MemoryFormat format) {
  return wanted ? at::empty_like(like, format) : Tensor();
}

// ATen converts the input to the result's dtype first, which matters only if that changes a value.
Tensor ConvertedFor(const Tensor& out, const Tensor& in) {
  const ScalarType from = in.scalar_type(), to = out.scalar_type();
  if (!IsIn(from, kAnyDtype) || !IsIn(to, kAnyDtype) || in.is_complex() != out.is_complex())
    return {};
  const bool exact =
      at::promoteTypes(from, to) == to && in.is_floating_point() == out.is_floating_point();
  return exact ? in : in.to(to);
}

}  // namespace tenon
