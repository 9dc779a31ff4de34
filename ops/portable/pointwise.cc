// Elementwise operators: those of the table in formulas.cc, and a few that do not fit its form.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cmath>
#include <memory>

#include "device/driver/current_device.h"
#include "ops/portable/common.h"
#include "ops/portable/formulas.h"
#include "ops/signature.h"

namespace tenon::portable {
namespace {

using Arguments = std::span<const c10::IValue>;
using enum Pointwise::Trait;

// Gives `out`, or a new tensor if that is undefined, the shape and strides that ATen would.
Tensor Shaped(const Tensor& out, ScalarType dtype, at::TensorList inputs) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).check_all_same_device(false).add_output(out);
  if (!out.defined()) config.declare_static_dtype_and_device(dtype, {kTenon, CurrentDevice()});
  for (const Tensor& input : inputs) config.add_const_input(input);
  return config.build().output();
}

class Formulated {
 public:
  explicit Formulated(const Pointwise& row) : row_(row), names_(row.names) {
    for (const std::string& name : names_.all) {
      const std::string flag = "has_" + name;
      const bool used = std::string_view(row.floating ? row.floating : "").find(flag) != flag.npos;
      flags_.push_back(used ? flag : "");
    }
  }

  size_t arity() const { return names_.all.size(); }

  // `given` is the tensor to write, if there is one.
  Maybe operator()(Arguments arguments, const Tensor& given = {}) const {
    const std::optional<ScalarType> common = CommonDtype(arguments);
    if (!common) return {};
    const ScalarType result = row_.traits & kToBool ? at::kBool : *common;
    const bool floating = at::isFloatingType(*common);
    const char* formula = floating ? row_.floating : row_.whole;
    if (formula == nullptr || !IsIn(*common, row_.traits & kTakesBool ? kReals : kOrdered) ||
        !Accepts(arguments, *common)) {
      return {};
    }
    // Which conversions of a result ATen allows differs from one operator to the next.
    if (given.defined() && given.dtype() != result) return {};
    c10::SmallVector<Tensor, 3> tensors;
    for (const c10::IValue& value : arguments) {
      if (value.isTensor() && value.toTensor().defined()) tensors.push_back(value.toTensor());
    }
    const Tensor out = Shaped(given, result, tensors);
    for (Tensor& tensor : tensors) tensor = ApartFrom(out, tensor);
    return Made(out, [&](Call& call) {
      Operands operands = {Ref("out", out)};
      for (size_t i = 0, next = 0; i < arity(); ++i) {
        const std::string& name = names_.all[i];
        const bool absent = IsAbsent(arguments[i]);
        if (!flags_[i].empty()) operands.push_back(Long(flags_[i], !absent));
        operands.push_back(absent                    ? Number(name, 0.0)
                           : arguments[i].isTensor() ? In(name, tensors[next++])
                                                     : Number(name, arguments[i].toScalar()));
        // As ATen converts an operand that is a number.
        if (!floating && *common != at::kBool)
          operands.back().integers[0] = Wrapped(operands.back().integers[0], *common);
      }
      Code code = Formula(formula, "formulas.cl");
      if (!floating && row_.traits & kDivides) {
        operands.push_back(Fault(call, TENON_INVALID, "ZeroDivisionError"));
        code.statements.insert(0, "if (y == 0) report(fault, 0, 0); ");
      }
      // A bool's truth does not survive the conversion of a number to an integer.
      DeclineUnless(*common != at::kBool ||
                    std::ranges::none_of(arguments, &c10::IValue::isDouble));
      Map(call, floating ? Wide(DtypeOf(*common)) : DtypeOf(*common), DimsOf(out.sizes()), code,
          operands);
    });
  }

 private:
  static bool IsAbsent(const c10::IValue& value) {
    return value.isNone() || (value.isTensor() && !value.toTensor().defined());
  }

  static int64_t Wrapped(int64_t value, ScalarType dtype) {
    const int unused = 64 - 8 * static_cast<int>(c10::elementSize(dtype));
    return dtype == at::kByte ? value & 0xff : value << unused >> unused;
  }

  std::optional<ScalarType> CommonDtype(Arguments arguments) const {
    at::native::ResultTypeState state;
    size_t present = 0;
    for (const c10::IValue& value : arguments.first(names_.operands)) {
      if (IsAbsent(value)) continue;
      ++present;
      if (!value.isTensor()) {
        state = at::native::update_result_type_state(value.toScalar(), state);
        continue;
      }
      const Tensor& tensor = value.toTensor();
      if (!IsIn(tensor.scalar_type(), kReals)) return {};
      if (!(row_.traits & kPromotes) && tensor.dtype() != arguments[0].toTensor().dtype())
        return {};
      state = at::native::update_result_type_state(tensor, state);
    }
    // Of operands that may be None, one must be given.
    if (present < std::min<size_t>(names_.operands, 2)) return {};
    const ScalarType common = at::native::result_type(state);
    return row_.traits & kToFloat && IsIn(common, kBits) ? c10::get_default_dtype_as_scalartype()
                                                         : common;
  }

  // ATen refuses a Scalar that its dtype cannot hold.
  bool Accepts(Arguments arguments, ScalarType common) const {
    c10::SmallVector<double, 4> parameters;
    for (size_t i = 0; i < arity(); ++i) {
      const c10::IValue& value = arguments[i];
      if (value.isTensor()) continue;
      if (!value.isNone() && !value.isBool() && !Fits(value.toScalar(), common)) return false;
      // Whether a negative bound wraps around for uint8 depends on the version of torch.
      if (common == at::kByte && row_.family.starts_with("clamp") && !value.isNone() &&
          value.toScalar().toDouble() < 0)
        return false;
      if (i < names_.operands) continue;
      if (value.isDouble() && !at::isFloatingType(common)) return false;
      parameters.push_back(value.isNone() ? NAN : value.toScalar().toDouble());
    }
    return row_.accepts == nullptr || row_.accepts(parameters.data());
  }

  const Pointwise row_;
  const Names names_;
  std::vector<std::string> flags_;
};

// For any overload whose arguments are the row's, with perhaps an out= argument after them.
Adapter FromTable(const c10::FunctionSchema& schema) {
  const std::string family = FamilyOf(schema.name().substr(std::size("aten::") - 1));
  const auto formulated = std::make_shared<const Formulated>(
      *std::ranges::find(PointwiseTable(), family, &Pointwise::family));
  const std::vector<c10::Argument>& all = schema.arguments();
  const size_t arity = formulated->arity();
  const auto is_plain = [](const c10::Argument& argument) {
    const std::string type = argument.type()->str();
    return !argument.is_out() && type.find('[') == type.npos &&
           (type.starts_with("Tensor") || type.starts_with("Scalar") || type.starts_with("float") ||
            type == "bool");
  };
  if (schema.returns().size() != 1 || all.size() != arity + all.back().is_out() ||
      !std::all_of(all.begin(), all.begin() + arity, is_plain)) {
    return nullptr;
  }
  const int written = all.back().is_out() ? arity : schema.is_mutable() ? 0 : -1;
  return [=](Arguments arguments, std::vector<c10::IValue>& results) {
    const Maybe out = (*formulated)(arguments.first(arity),
                                    written < 0 ? Tensor() : arguments[written].toTensor());
    if (out) results.emplace_back(*out);
    return out.has_value();
  };
}

std::vector<std::string> Families() {
  std::vector<std::string> families;
  for (const Pointwise& row : PointwiseTable()) {
    if (!(row.traits & kListsOnly)) families.emplace_back(row.family);
  }
  return families;
}

Maybe Apply(const Pointwise& row, std::initializer_list<c10::IValue> arguments,
            const Tensor& out = {}) {
  return Formulated(row)({arguments.begin(), arguments.size()}, out);
}

bool DivideAndRound(const Tensor& self, const Tensor& other, const std::optional<std::string>& mode,
                    const Tensor& out) {
  if (!mode)
    return Apply({"", "x y", kPromotes | kToFloat, "x / y"}, {self, other}, out).has_value();
  const bool floors = mode == "floor";
  const Pointwise row = {"", "x y", kPromotes | kDivides,
                         floors ? "floor_divide(x, y)" : "trunc(x / y)",
                         floors ? "floor_divide(x, y)" : "truncated_divide(x, y)"};
  return (floors || mode == "trunc") && Apply(row, {self, other}, out);
}

// Floats are the elementwise kernel's.
template <typename Base, typename Exponent>
bool WholePower(const Base& base, const Exponent& exponent, const Tensor& out) {
  if constexpr (std::is_same_v<Exponent, Scalar>) {
    if (!exponent.isIntegral(/*includeBool=*/false) || exponent.toDouble() < 0) return false;
  }
  return Is(out, kIntegers) &&
         Apply({"", "x y", kPromotes, nullptr, "whole_power(x, y)"}, {base, exponent}, out);
}

Maybe RoundToDecimals(const Tensor& self, int64_t decimals) {
  if (!Is(self, kFloats)) return {};
  const char* formula = decimals < 0 ? "rint(x / scale) * scale" : "rint(x * scale) / scale";
  return Apply({"", "x | scale", 0, formula}, {self, std::pow(10.0, std::abs(double(decimals)))});
}

Maybe EluBackward(const Tensor& grad, const Scalar& alpha, const Scalar& scale,
                  const Scalar& input_scale, bool is_result, const Tensor& x) {
  if (is_result && alpha.toDouble() < 0) return {};
  return Apply({"", "grad x | alpha scale input_scale is_result", 0,
                "x <= 0 ? grad * input_scale * (is_result != 0 ? x + alpha * scale : "
                "alpha * scale * exponential(x * input_scale)) : grad * scale"},
               {grad, x, alpha, scale, input_scale, is_result});
}

// As on CUDA, the gradient needs no buffer. It has the CPU's shape all the same, for the next
// route.
std::optional<Two> LogSigmoid(const Tensor& self) {
  if (!Is(self, kFloats)) return {};
  const Tensor out = self.new_empty(self.sizes()), buffer = self.new_empty(self.sizes());
  return Made(Two(out, buffer), [&](Call& call) {
    Map(call, Wide(self), DimsOf(self.sizes()),
        {"const T z = exponential(-fabs(x)); put(out, 0, minimum(x, 0) - log1p(z)); put(buffer, 0, "
         "z);"},
        {Ref("out", out), Ref("buffer", buffer), In("x", self)});
  });
}

Maybe LogSigmoidBackward(const Tensor& grad, const Tensor& self, const Tensor& /*buffer*/) {
  return Apply({"", "grad x", 0, "grad * sigmoid(-x)"}, {grad, self});
}

std::optional<Two> PreluBackward(const Tensor& grad, const Tensor& self, const Tensor& weight) {
  const Maybe of_input =
      Apply({"", "x weight grad", 0, "x > 0 ? grad : weight * grad"}, {self, weight, grad});
  const Maybe of_weight =
      Apply({"", "x weight grad", 0, "x > 0 ? 0 : x * grad"}, {self, weight, grad});
  return of_input && of_weight ? std::optional(Two(*of_input, *of_weight)) : std::nullopt;
}

bool Halves(const Tensor& self, int64_t dim) {
  return Is(self, kFloats) && self.dim() > 0 && self.size(dim) % 2 == 0 && self.size(dim) > 0;
}

Maybe Glu(const Tensor& self, int64_t dim) {
  if (!Halves(self, dim)) return {};
  const std::vector<Tensor> halves = self.chunk(2, dim);
  return Apply({"", "x gate", 0, "x * sigmoid(gate)"}, {halves[0], halves[1]});
}

Maybe GluBackward(const Tensor& grad, const Tensor& self, int64_t dim) {
  if (!Halves(self, dim)) return {};
  const Tensor out = self.new_empty(self.sizes());
  const std::vector<Tensor> halves = self.chunk(2, dim), outs = out.chunk(2, dim);
  if (!Alike(grad, halves[0])) return {};
  return Made(out, [&](Call& call) {
    Map(call, Wide(self), DimsOf(grad.sizes()),
        {"const T s = sigmoid(gate); put(of_x, 0, grad * s); put(of_gate, 0, grad * x * s * (1 - "
         "s));"},
        {Ref("of_x", outs[0]), Ref("of_gate", outs[1]), In("grad", grad), In("x", halves[0]),
         In("gate", halves[1])});
  });
}

bool FillMaskedWithTensor(const Tensor& self, const Tensor& mask, const Tensor& value) {
  if (value.dim() != 0 || mask.dtype() != at::kBool ||
      !at::is_expandable_to(mask.sizes(), self.sizes()) || !Apart(self, mask)) {
    return false;
  }
  // A value that needs converting may overflow, which only the host can refuse.
  if (value.is_cpu() || value.dtype() != self.dtype())
    return self.masked_fill_(mask, value.item()).defined();
  return tenon::Map(TENON_WHERE, self.scalar_type(), self, {mask, value, self});
}

template <bool polar>
bool MakeComplex(const Tensor& a, const Tensor& b, const Tensor& out) {
  if (!Is(a, kFloats) || !Is(b, kFloats) || a.dtype() != b.dtype() || !Is(out, kComplexes) ||
      at::toRealValueType(out.scalar_type()) != a.scalar_type() || !Apart(out, a) ||
      !Apart(out, b)) {
    return false;
  }
  return Run({Shaped(out, out.scalar_type(), {a, b})}, [&](Call& call) {
    Map(call, Wide(a), DimsOf(out.sizes()),
        {polar ? "put(out, 0, a * cos(b)); put(out, 1, a * sin(b));"
               : "put(out, 0, a); put(out, 1, b);"},
        {Ref("out", ViewOf(out).Part(0)), In("a", a), In("b", b)});
  });
}

Maybe Modulus(const Tensor& self) {
  if (!Is(self, kComplexes)) return {};
  const Tensor out = at::empty_like(self, at::toRealValueType(self.scalar_type()));
  return Made(out, [&](Call& call) {
    Compute(call, Wide(out), ViewOf(out), "hypot(x, y)",
            {In("x", ViewOf(self).Part(0)), In("y", ViewOf(self).Part(1))});
  });
}

bool AssertWithMessage(const Tensor& self, const std::string& message) {
  return self.numel() == 1 && Is(self, kReals) && Run({}, [&](Call& call) {
           Map(call, Wide(self), DimsOf(self.sizes()), {"if (x == 0) report(fault, 0, 0);"},
               {In("x", self),
                Fault(call, TENON_INVALID, message.empty() ? "Assertion is failed" : message)});
         });
}

bool Assert(const Tensor& self) {
  return AssertWithMessage(self, "Expected Tensor with single nonzero value, but got zero");
}

const PortableTable kFormulas("Elementwise", Families(), FromTable);
const PortableTable kOthers("Elementwise",
                            {
                                {"div.out_mode", Typed(DivideAndRound)},
                                {"pow.Tensor_Tensor_out", Typed(WholePower<Tensor, Tensor>)},
                                {"pow.Tensor_Scalar_out", Typed(WholePower<Tensor, Scalar>)},
                                {"pow.Scalar_out", Typed(WholePower<Scalar, Tensor>)},
                                {"round.decimals", Typed(RoundToDecimals)},
                                {"elu_backward", Typed(EluBackward)},
                                {"log_sigmoid_forward", Typed(LogSigmoid)},
                                {"log_sigmoid_backward", Typed(LogSigmoidBackward)},
                                {"_prelu_kernel_backward", Typed(PreluBackward)},
                                {"glu", Typed(Glu)},
                                {"glu_backward", Typed(GluBackward)},
                                {"masked_fill_.Tensor", Typed(FillMaskedWithTensor)},
                                {"complex.out", Typed(MakeComplex<false>)},
                                {"polar.out", Typed(MakeComplex<true>)},
                                {"abs", Typed(Modulus)},
                                {"_assert_async", Typed(Assert)},
                                {"_assert_async.msg", Typed(AssertWithMessage)},
                            });

}  // namespace
}  // namespace tenon::portable
