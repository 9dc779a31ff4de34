// Operators on the driver's elementwise kernel.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/add_meta_dispatch.h>
#include <ATen/ops/addcdiv_meta_dispatch.h>
#include <ATen/ops/addcmul_meta_dispatch.h>
#include <ATen/ops/bitwise_and_meta_dispatch.h>
#include <ATen/ops/bitwise_not_meta_dispatch.h>
#include <ATen/ops/bitwise_or_meta_dispatch.h>
#include <ATen/ops/bitwise_xor_meta_dispatch.h>
#include <ATen/ops/clamp_max_meta_dispatch.h>
#include <ATen/ops/clamp_meta_dispatch.h>
#include <ATen/ops/clamp_min_meta_dispatch.h>
#include <ATen/ops/cos_meta_dispatch.h>
#include <ATen/ops/div_meta_dispatch.h>
#include <ATen/ops/eq_meta_dispatch.h>
#include <ATen/ops/exp_meta_dispatch.h>
#include <ATen/ops/ge_meta_dispatch.h>
#include <ATen/ops/gelu_backward_meta_dispatch.h>
#include <ATen/ops/gelu_meta_dispatch.h>
#include <ATen/ops/gt_meta_dispatch.h>
#include <ATen/ops/isneginf_meta_dispatch.h>
#include <ATen/ops/le_meta_dispatch.h>
#include <ATen/ops/lerp_meta_dispatch.h>
#include <ATen/ops/log_meta_dispatch.h>
#include <ATen/ops/lt_meta_dispatch.h>
#include <ATen/ops/maximum_meta_dispatch.h>
#include <ATen/ops/minimum_meta_dispatch.h>
#include <ATen/ops/mul_meta_dispatch.h>
#include <ATen/ops/ne_meta_dispatch.h>
#include <ATen/ops/neg_meta_dispatch.h>
#include <ATen/ops/pow_meta_dispatch.h>
#include <ATen/ops/reciprocal_meta_dispatch.h>
#include <ATen/ops/rsqrt_meta_dispatch.h>
#include <ATen/ops/sigmoid_backward_meta_dispatch.h>
#include <ATen/ops/sigmoid_meta_dispatch.h>
#include <ATen/ops/silu_backward_meta_dispatch.h>
#include <ATen/ops/silu_meta_dispatch.h>
#include <ATen/ops/sin_meta_dispatch.h>
#include <ATen/ops/sqrt_meta_dispatch.h>
#include <ATen/ops/sub_meta_dispatch.h>
#include <ATen/ops/tanh_backward_meta_dispatch.h>
#include <ATen/ops/tanh_meta_dispatch.h>
#include <ATen/ops/threshold_backward_meta_dispatch.h>
#include <ATen/ops/tril_meta_dispatch.h>
#include <ATen/ops/triu_meta_dispatch.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/kernels/common.h"

namespace tenon {
namespace {

namespace meta = at::meta;
using MaybeScalar = const std::optional<Scalar>&;

template <typename... Arguments>
using Check = Tensor& (*)(const Arguments&..., Tensor&);

// How an operator uses the kernel. Dtypes outside `dtypes` are left to the next route.
struct Rule {
  int op;
  Dtypes dtypes;
  bool promotes_integers = false;
  bool swaps = false;
};
constexpr Rule Floating(int op) { return {op, kFloats, true}; }
constexpr Rule Swapped(int op) { return {op, kReals, false, true}; }

ScalarType CommonDtype(Inputs inputs) {
  at::native::ResultTypeState state;
  for (const Input& input : inputs) {
    state = input.constant ? at::native::update_result_type_state(*input.constant, state)
                           : at::native::update_result_type_state(input.tensor, state);
  }
  return at::native::result_type(state);
}

// `factor` is a Scalar that ATen converts to the common dtype, refusing one that overflows.
bool Apply(Rule rule, const Tensor& out, Inputs inputs, MaybeScalar factor = {}) {
  ScalarType dtype = CommonDtype(inputs);
  if (rule.promotes_integers && IsIn(dtype, kBits)) dtype = c10::get_default_dtype_as_scalartype();
  if (!IsIn(dtype, rule.dtypes) || (factor && !Fits(*factor, dtype))) return false;
  if (factor && factor->isFloatingPoint() && IsIn(dtype, kBits)) return false;
  if (rule.swaps) return Map(rule.op, dtype, out, {inputs.begin()[1], inputs.begin()[0]});
  return Map(rule.op, dtype, out, inputs, factor);
}

// The adapter of an out= overload whose other arguments are all operands.
template <typename... Arguments>
struct Operands {
  template <Check<Arguments...> check, Rule rule>
  static bool Run(const Arguments&... arguments, Tensor out) {
    check(arguments..., out);
    return Apply(rule, out, {arguments...});
  }
};
template <Check<Tensor> check, Rule rule>
Adapter Unary() {
  return Typed(Operands<Tensor>::Run<check, rule>);
}
template <Check<Tensor, Tensor> check, Rule rule>
Adapter Binary() {
  return Typed(Operands<Tensor, Tensor>::Run<check, rule>);
}
template <Check<Tensor, Scalar> check, Rule rule>
Adapter WithScalar() {
  return Typed(Operands<Tensor, Scalar>::Run<check, rule>);
}

bool Add(const Tensor& self, const Tensor& other, const Scalar& alpha, Tensor out) {
  meta::add_outf(self, other, alpha, out);
  return Apply({TENON_ADD, kAnyDtype}, out, {self, other}, alpha);
}

bool Subtract(const Tensor& self, const Tensor& other, const Scalar& alpha, Tensor out) {
  meta::sub_outf(self, other, alpha, out);
  return Apply({TENON_ADD, kNumbers}, out, {self, other}, -alpha);
}

template <Check<Tensor, Tensor, Tensor, Scalar> check, int op>
bool AddScaled(const Tensor& self, const Tensor& y, const Tensor& z, const Scalar& value,
               Tensor out) {
  check(self, y, z, value, out);
  return Apply({op, kFloats}, out, {self, y, z}, value);
}

bool Power(const Tensor& self, const Scalar& exponent, Tensor out) {
  meta::pow_outf(self, exponent, out);
  const ScalarType dtype = CommonDtype({self, exponent});
  if (!IsIn(dtype, kFloats) || !Fits(exponent, dtype)) return false;
  if (exponent.equal(2)) return Map(TENON_MUL, dtype, out, {self.to(dtype), self.to(dtype)});
  // ATen takes these as roots, which differ from pow at -0 and -inf.
  if (dtype != at::kHalf && std::abs(exponent.toDouble()) == 0.5) {
    return Map(exponent.equal(0.5) ? TENON_SQRT : TENON_RSQRT, dtype, out, {self});
  }
  return Map(TENON_POW, dtype, out, {self, exponent});
}

bool LerpByScalar(const Tensor& self, const Tensor& end, const Scalar& weight, Tensor out) {
  meta::lerp_outf(self, end, weight, out);
  const ScalarType dtype = self.scalar_type();
  return IsIn(dtype, kFloats) && Fits(weight, dtype) &&
         Map(TENON_LERP, dtype, out, {self, end, weight});
}

bool Gelu(const Tensor& self, const std::string& form, Tensor out) {
  meta::gelu_outf(self, form, out);
  return (form == "none" || form == "tanh") &&
         Apply({form == "tanh" ? TENON_GELU_TANH : TENON_GELU, kFloats}, out, {self});
}

bool GeluBackward(const Tensor& grad, const Tensor& self, const std::string& form, Tensor out) {
  meta::gelu_backward_outf(grad, self, form, out);
  const int op = form == "tanh" ? TENON_GELU_TANH_BACKWARD : TENON_GELU_BACKWARD;
  return (form == "none" || form == "tanh") && Apply({op, kFloats}, out, {grad, self});
}

// Without an adapter of its own, autograd would break this overload into five operators.
std::optional<Tensor> SiluBackward(const Tensor& grad, const Tensor& self) {
  if (grad.is_cpu() || grad.dtype() != self.dtype()) return {};
  Tensor out = grad.new_empty({0});
  meta::silu_backward_outf(grad, self, out);
  if (!Apply({TENON_SILU_BACKWARD, kFloats}, out, {grad, self})) return {};
  return out;
}

bool Bound(const Tensor& self, MaybeScalar low, MaybeScalar high, const Tensor& out) {
  const ScalarType dtype = out.scalar_type();
  // Whether a negative bound wraps around for uint8 depends on the version of torch.
  const auto plain = [&](MaybeScalar bound) {
    return !bound || (Fits(*bound, dtype) && (dtype != at::kByte || bound->toDouble() >= 0));
  };
  if (!IsIn(dtype, kOrdered) || !plain(low) || !plain(high)) return false;
  if (!high) return Map(TENON_MAXIMUM, dtype, out, {self, *low});
  const Tensor raised =
      low ? Mapped(TENON_MAXIMUM, dtype, out.new_empty(out.sizes()), {self, *low}) : self;
  return Map(TENON_MINIMUM, dtype, out, {raised, *high});
}

bool Clamp(const Tensor& self, MaybeScalar low, MaybeScalar high, Tensor out) {
  return Bound(self, low, high, meta::clamp_outf(self, low, high, out));
}
bool ClampMin(const Tensor& self, const Scalar& low, Tensor out) {
  return Bound(self, low, {}, meta::clamp_min_outf(self, low, out));
}
bool ClampMax(const Tensor& self, const Scalar& high, Tensor out) {
  return Bound(self, {}, high, meta::clamp_max_outf(self, high, out));
}

std::optional<Tensor> Relu(const Tensor& self) {
  return IsIn(self.scalar_type(), kOrdered) ? std::optional(self.clamp_min(0)) : std::nullopt;
}
bool ReluInPlace(const Tensor& self) { return Bound(self, 0, {}, self); }

bool ReluBackward(const Tensor& grad, const Tensor& self, const Scalar& threshold, Tensor out) {
  meta::threshold_backward_outf(grad, self, threshold, out);
  const ScalarType dtype = self.scalar_type();
  if (!IsIn(dtype, kFloats) || grad.dtype() != dtype || !threshold.equal(0)) return false;
  const Tensor off =
      Mapped(TENON_LE, dtype, NewTensor(out, out.sizes(), at::kBool), {self, Scalar(0)});
  return Map(TENON_WHERE, dtype, out, {off, Scalar(0), grad});
}

bool IsNegativeInfinity(const Tensor& self, Tensor out) {
  meta::isneginf_outf(self, out);
  return self.is_floating_point() &&
         Apply({TENON_EQ, kFloats}, out, {self, Scalar(-std::numeric_limits<double>::infinity())});
}

// These two are not structured, but make the same checks as an operator that is.
bool Absolute(const Tensor& self, Tensor out) {
  return IsIn(self.scalar_type(), kOrdered) && self.dtype() == out.dtype() &&
         Apply({TENON_ABS, kOrdered}, meta::neg_outf(self, out), {self});
}
bool LogicalNot(const Tensor& self, Tensor out) {
  return !self.is_cpu() &&
         Apply({TENON_EQ, kReals}, meta::eq_outf(self, false, out), {self, Scalar(false)});
}

bool WhereInto(const Tensor& condition, const Tensor& self, const Tensor& other,
               const Tensor& out) {
  const ScalarType dtype = CommonDtype({self, other});
  if (condition.dtype() != at::kBool || out.dtype() != dtype || !IsIn(dtype, kAnyDtype))
    return false;
  at::TensorIteratorConfig()
      .check_all_same_dtype(false)
      .check_all_same_device(false)
      .add_output(out)
      .add_const_input(condition)
      .add_const_input(self)
      .add_const_input(other)
      .build();
  return Map(TENON_WHERE, dtype, out, {condition, self, other});
}

std::optional<Tensor> Where(const Tensor& condition, const Tensor& self, const Tensor& other) {
  const Tensor& on_device = !condition.is_cpu() ? condition : !self.is_cpu() ? self : other;
  const Tensor out = NewTensor(on_device, {0}, CommonDtype({self, other}));
  return WhereInto(condition, self, other, out) ? std::optional(out) : std::nullopt;
}

bool MaskedFill(const Tensor& self, const Tensor& mask, const Scalar& value) {
  return mask.dtype() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()) &&
         Apart(self, mask) && Fits(value, self.scalar_type()) &&
         Map(TENON_WHERE, self.scalar_type(), self, {mask, value, self});
}

// These are what the CPU's kernels do, but through operators that have adapters.
std::optional<Tensor> SubtractFrom(const Tensor& self, const Tensor& other, const Scalar& alpha) {
  return other.sub(self, alpha);
}
std::optional<Tensor> IsNan(const Tensor& self) { return self.ne(self); }
std::optional<Tensor> DropoutBackward(const Tensor& grad, const Tensor& mask, double scale) {
  return grad.mul(mask).mul(scale);
}

enum class Side { kLower, kUpper };

template <Tensor& (*check)(const Tensor&, int64_t, Tensor&), Side side>
bool Triangle(const Tensor& self, int64_t diagonal, Tensor out) {
  check(self, diagonal, out);
  const int64_t height = self.size(-2), width = self.size(-1);
  const Tensor edge = Ramp(self, height, std::clamp(diagonal, -height, width), 1);
  const Tensor columns = Ramp(self, width, 0, 1);
  if (!edge.defined()) return false;
  std::pair<Input, Input> ordered(columns, edge.unsqueeze(1));
  if (side == Side::kUpper) std::swap(ordered.first, ordered.second);
  const Tensor kept = Mapped(TENON_LE, at::kLong, NewTensor(self, {height, width}, at::kBool),
                             {ordered.first, ordered.second});
  return Map(TENON_WHERE, self.scalar_type(), out, {kept, self, Scalar(0)});
}

// With no branch on a value, so that the host never waits for the device.
bool UpdateScale(const Tensor& scale, const Tensor& clean_steps, const Tensor& found_inf,
                 double growth, double backoff, int64_t interval) {
  if (!IsAbsentOrOneFloat(scale) || !IsAbsentOrOneFloat(found_inf) || found_inf.is_cpu() ||
      clean_steps.numel() != 1 || clean_steps.dtype() != at::kInt || !Fits(interval, at::kInt)) {
    return false;
  }
  const Tensor clean = found_inf.reshape({}).eq(0), next = clean_steps.reshape({}).add(1);
  const Tensor due = next.eq(interval), grown = scale.mul(growth);
  const Tensor finite = grown.abs().le(std::numeric_limits<float>::max());
  scale.copy_(grown.where(due.logical_and(finite), scale).where(clean, scale.mul(backoff)));
  clean_steps.copy_(next.mul(clean).mul(due.logical_not()));
  return true;
}

const AdapterTable kElementwise(
    TENON_KERNEL(elementwise),
    {
        {"neg.out", Unary<meta::neg_outf, Rule{TENON_NEG, kNumbers}>()},
        {"reciprocal.out", Unary<meta::reciprocal_outf, Floating(TENON_RECIPROCAL)>()},
        {"sqrt.out", Unary<meta::sqrt_outf, Floating(TENON_SQRT)>()},
        {"rsqrt.out", Unary<meta::rsqrt_outf, Floating(TENON_RSQRT)>()},
        {"exp.out", Unary<meta::exp_outf, Floating(TENON_EXP)>()},
        {"log.out", Unary<meta::log_outf, Floating(TENON_LOG)>()},
        {"sin.out", Unary<meta::sin_outf, Floating(TENON_SIN)>()},
        {"cos.out", Unary<meta::cos_outf, Floating(TENON_COS)>()},
        {"tanh.out", Unary<meta::tanh_outf, Floating(TENON_TANH)>()},
        {"sigmoid.out", Unary<meta::sigmoid_outf, Floating(TENON_SIGMOID)>()},
        {"silu.out", Unary<meta::silu_outf, Rule{TENON_SILU, kFloats}>()},
        {"bitwise_not.out", Unary<meta::bitwise_not_outf, Rule{TENON_NOT, kBits}>()},
        {"mul.out", Binary<meta::mul_outf, Rule{TENON_MUL, kAnyDtype}>()},
        {"div.out", Binary<meta::div_outf, Floating(TENON_DIV)>()},
        {"pow.Tensor_Tensor_out", Binary<meta::pow_outf, Rule{TENON_POW, kFloats}>()},
        {"pow.Scalar_out",
         Typed(Operands<Scalar, Tensor>::Run<meta::pow_outf, Rule{TENON_POW, kFloats}>)},
        {"maximum.out", Binary<meta::maximum_outf, Rule{TENON_MAXIMUM, kReals}>()},
        {"minimum.out", Binary<meta::minimum_outf, Rule{TENON_MINIMUM, kReals}>()},
        {"bitwise_and.Tensor_out", Binary<meta::bitwise_and_outf, Rule{TENON_AND, kBits}>()},
        {"bitwise_or.Tensor_out", Binary<meta::bitwise_or_outf, Rule{TENON_OR, kBits}>()},
        {"bitwise_xor.Tensor_out", Binary<meta::bitwise_xor_outf, Rule{TENON_XOR, kBits}>()},
        {"logical_and.out", Binary<meta::eq_outf, Rule{TENON_AND, kBools}>()},
        {"logical_or.out", Binary<meta::eq_outf, Rule{TENON_OR, kBools}>()},
        {"eq.Tensor_out", Binary<meta::eq_outf, Rule{TENON_EQ, kAnyDtype}>()},
        {"ne.Tensor_out", Binary<meta::ne_outf, Rule{TENON_NE, kAnyDtype}>()},
        {"lt.Tensor_out", Binary<meta::lt_outf, Rule{TENON_LT, kReals}>()},
        {"le.Tensor_out", Binary<meta::le_outf, Rule{TENON_LE, kReals}>()},
        {"gt.Tensor_out", Binary<meta::gt_outf, Swapped(TENON_LT)>()},
        {"ge.Tensor_out", Binary<meta::ge_outf, Swapped(TENON_LE)>()},
        {"eq.Scalar_out", WithScalar<meta::eq_outf, Rule{TENON_EQ, kAnyDtype}>()},
        {"ne.Scalar_out", WithScalar<meta::ne_outf, Rule{TENON_NE, kAnyDtype}>()},
        {"lt.Scalar_out", WithScalar<meta::lt_outf, Rule{TENON_LT, kReals}>()},
        {"le.Scalar_out", WithScalar<meta::le_outf, Rule{TENON_LE, kReals}>()},
        {"gt.Scalar_out", WithScalar<meta::gt_outf, Swapped(TENON_LT)>()},
        {"ge.Scalar_out", WithScalar<meta::ge_outf, Swapped(TENON_LE)>()},
        {"tanh_backward.grad_input",
         Binary<meta::tanh_backward_outf, Rule{TENON_TANH_BACKWARD, kFloats}>()},
        {"sigmoid_backward.grad_input",
         Binary<meta::sigmoid_backward_outf, Rule{TENON_SIGMOID_BACKWARD, kFloats}>()},
        {"silu_backward.grad_input",
         Binary<meta::silu_backward_outf, Rule{TENON_SILU_BACKWARD, kFloats}>()},
        {"lerp.Tensor_out",
         Typed(Operands<Tensor, Tensor, Tensor>::Run<meta::lerp_outf, Rule{TENON_LERP, kFloats}>)},
        {"addcmul.out", Typed(AddScaled<meta::addcmul_outf, TENON_ADDCMUL>)},
        {"addcdiv.out", Typed(AddScaled<meta::addcdiv_outf, TENON_ADDCDIV>)},
        {"add.out", Typed(Add)},
        {"sub.out", Typed(Subtract)},
        {"rsub.Tensor", Typed(SubtractFrom)},
        {"pow.Tensor_Scalar_out", Typed(Power)},
        {"lerp.Scalar_out", Typed(LerpByScalar)},
        {"gelu.out", Typed(Gelu)},
        {"gelu_backward.grad_input", Typed(GeluBackward)},
        {"silu_backward", Typed(SiluBackward)},
        {"clamp.out", Typed(Clamp)},
        {"clamp_min.out", Typed(ClampMin)},
        {"clamp_max.out", Typed(ClampMax)},
        {"relu", Typed(Relu)},
        {"relu_", Typed(ReluInPlace)},
        {"threshold_backward.grad_input", Typed(ReluBackward)},
        {"isnan", Typed(IsNan)},
        {"isneginf.out", Typed(IsNegativeInfinity)},
        {"abs.out", Typed(Absolute)},
        {"logical_not.out", Typed(LogicalNot)},
        {"where.self", Typed(Where)},
        {"where.self_out", Typed(WhereInto)},
        {"masked_fill_.Scalar", Typed(MaskedFill)},
        {"native_dropout_backward", Typed(DropoutBackward)},
        {"tril.out", Typed(Triangle<meta::tril_outf, Side::kLower>)},
        {"triu.out", Typed(Triangle<meta::triu_outf, Side::kUpper>)},
        {"_amp_update_scale_", Typed(UpdateScale)},
    });

}  // namespace
}  // namespace tenon
