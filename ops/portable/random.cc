// Random numbers beyond the table's three distributions. As there, each element takes one position
// of the generator, so a tensor that is drawn in pieces equals one that is drawn whole.
#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>

#include <cmath>
#include <limits>

#include "device/generator.h"
#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

using MaybeGenerator = const std::optional<at::Generator>&;

void RequireOwnDraws(const Call& call) {
  DeclineUnless((call.target().flags & TENON_TARGET_KEEPS_DRAWS) == 0);
}

// The code draws from `seed` at `offset + i`.
Operands Positions(const Dims& shape, MaybeGenerator generator, const Tensor& on) {
  const RandomState state = DrawPositions(generator, on.device().index(), drivers::CountOf(shape));
  return {Position("i", shape), Long("seed", state.seed), Long("offset", state.offset)};
}

bool Draw(const Tensor& self, bool whole, MaybeGenerator generator, const Code& code,
          const std::function<Operands(Call&)>& more) {
  return Run({self}, [&](Call& call) {
    RequireOwnDraws(call);
    const Dims shape = DimsOf(self.sizes());
    Operands operands = more(call);
    operands.insert(operands.begin(), Ref("out", self));
    std::ranges::copy(Positions(shape, generator, self), std::back_inserter(operands));
    Map(call, whole ? TENON_INT64 : std::max<TenonDtype>(Wide(self), TENON_FLOAT32), shape, code,
        operands, 4);
  });
}

bool DrawReals(const Tensor& self, MaybeGenerator generator, std::string_view formula, double a,
               double b = 0) {
  return Draw(self, false, generator, Formula(formula, "random.cl"),
              [&](Call&) { return Operands{Number("a", a), Number("b", b)}; });
}

// The largest whole number up to which the dtype holds them all.
int64_t Largest(ScalarType dtype) {
  if (dtype == at::kBool) return 1;
  if (dtype == at::kByte) return 255;
  if (!at::isFloatingType(dtype)) return INT64_MAX >> (64 - 8 * c10::elementSize(dtype));
  return int64_t{1} << (dtype == at::kDouble  ? 53
                        : dtype == at::kFloat ? 24
                        : dtype == at::kHalf  ? 11
                                              : 8);
}

bool IntegersBetween(const Tensor& self, int64_t low, std::optional<int64_t> end,
                     MaybeGenerator generator) {
  if (!Is(self, kReals) || (end && *end <= low)) return false;
  const ScalarType dtype = self.scalar_type();
  const int64_t largest = Largest(dtype), high = end ? *end - 1 : largest;
  const int64_t smallest =
      dtype == at::kBool || dtype == at::kByte ? 0 : -largest - !self.is_floating_point();
  if (low < smallest || high > largest || low > high) return false;
  // A count of 0 stands for 2^64.
  const Code code = Formula(
      "(T)(low + (count == 0 ? random_bits(seed, offset + i, 0) : random_bits(seed, offset + i, 0) "
      "% (u64)count))",
      "random.cl");
  return Draw(self, true, generator, code, [&](Call&) {
    return Operands{Long("low", low),
                    Long("count", static_cast<int64_t>(uint64_t(high) - uint64_t(low) + 1))};
  });
}
bool IntegersBelow(const Tensor& self, int64_t end, MaybeGenerator generator) {
  return IntegersBetween(self, 0, end, generator);
}
bool AnyIntegers(const Tensor& self, MaybeGenerator generator) {
  return IntegersBetween(self, 0, {}, generator);
}

// The order that sorts 64 random bits for each place.
bool Permutation(int64_t count, MaybeGenerator generator, const Tensor& out) {
  if (count < 0 || !Is(out, kOrdered) || count - 1 > Largest(out.scalar_type()) ||
      (out.numel() > 0 && !out.sizes().equals({count})))
    return false;
  const Tensor keys = NewTensor(out, {count}, at::kLong);
  return IntegersBetween(keys, INT64_MIN, {}, generator) &&
         out.resize_({count}).copy_(keys.argsort()).defined();
}

bool Exponential(const Tensor& self, double rate, MaybeGenerator generator) {
  return Is(self, kFloats) && rate > 0 &&
         DrawReals(self, generator, "-log(random_open_unit(seed, offset + i)) / a", rate);
}

bool Geometric(const Tensor& self, double p, MaybeGenerator generator) {
  return Is(self, kOrdered) && p > 0 && p < 1 &&
         DrawReals(self, generator, "ceil(log(random_open_unit(seed, offset + i)) / a)",
                   std::log1p(-p));
}

// PI is a little more than pi in float32, which would turn the lower tail over.
bool Cauchy(const Tensor& self, double median, double width, MaybeGenerator generator) {
  return Is(self, kFloats) && width > 0 &&
         DrawReals(
             self, generator,
             "a + b * tan(nextafter(PI, (T)0) * (random_open_unit(seed, offset + i) - R(0.5)))",
             median, width);
}

bool LogNormal(const Tensor& self, double mean, double deviation, MaybeGenerator generator) {
  return Is(self, kFloats) && deviation > 0 &&
         DrawReals(self, generator, "exp(random_normal(seed, offset + i, a, b))", mean, deviation);
}

bool Coins(const Tensor& self, const Tensor& given, MaybeGenerator generator) {
  if (!Is(self, kReals) || !IsIn(given.scalar_type(), kFloats) ||
      !at::is_expandable_to(given.sizes(), self.sizes()))
    return false;
  const Tensor p = ApartFrom(self, given.to(self.device(), /*non_blocking=*/!given.is_pinned()));
  const Code code = {
      "if (!(p >= 0 && p <= 1)) report(fault, 0, 0); "
      "put(out, 0, (i64)random_word(seed, offset + i, 0) < (i64)ceil(p * R(4294967296.0)));",
      "random.cl"};
  return Draw(self, false, generator, code, [&](Call& call) {
    return Operands{In("p", p), Fault(call, TENON_INVALID,
                                      "Expected p_in >= 0 && p_in <= 1, for every probability")};
  });
}

Maybe NewCoins(const Tensor& p, MaybeGenerator generator) {
  const Tensor out = p.new_empty(p.sizes());
  return Coins(out, p, generator) ? Maybe(out) : std::nullopt;
}

template <typename Mean, typename Deviation>
Maybe Normal(const Mean& mean, const Deviation& deviation, MaybeGenerator generator) {
  Tensor like;
  Integers shape;
  for (const c10::IValue& value : {c10::IValue(mean), c10::IValue(deviation)}) {
    if (!value.isTensor()) continue;
    const Tensor& tensor = value.toTensor();
    if (!Is(tensor, kFloats) || !at::are_expandable(shape, tensor.sizes())) return {};
    shape = at::infer_size(shape, tensor.sizes());
    if (!like.defined()) like = tensor;
  }
  if constexpr (std::is_same_v<Deviation, double>) {
    if (!(deviation >= 0)) return {};
  }
  const auto named = [](std::string_view name, const c10::IValue& value) {
    return value.isTensor() ? In(name, value.toTensor()) : Number(name, value.toDouble());
  };
  const Tensor out = like.new_empty(shape);
  const Code code = {
      "if (!(b >= 0)) report(fault, 0, 0); put(out, 0, random_normal(seed, offset + i, a, b));",
      "random.cl"};
  const bool ran = Draw(out, false, generator, code, [&](Call& call) {
    return Operands{named("a", mean), named("b", deviation),
                    Fault(call, TENON_INVALID, "normal expects all elements of std >= 0.0")};
  });
  return ran ? Maybe(out) : std::nullopt;
}

Maybe Multinomial(const Tensor& self, int64_t samples, bool replaces, MaybeGenerator generator) {
  if (!Is(self, kFloats) || self.dim() < 1 || self.dim() > 2 || self.size(-1) == 0 ||
      self.size(-1) > 1 << 24 || samples < 1 || (!replaces && samples > self.size(-1))) {
    return {};
  }
  Integers shape = self.sizes().vec();
  shape.back() = samples;
  const Tensor out = NewTensor(self, shape, at::kLong);
  return Made(out, [&](Call& call) {
    RequireOwnDraws(call);
    const View p = ViewOf(self), to = ViewOf(out);
    const int dim = p.rank() - 1;
    const TenonDtype compute = Wide(self);
    const View largest =
        Reduced(call, compute, p.shape, With(p.shape, dim, 1),
                {Reducer::kMax, "p >= 0 ? p : INF",
                 "if (!(total > 0 && total < INF)) report(fault, 0, 0); put(out, 0, total);"},
                {In("p", p), Fault(call, TENON_INVALID,
                                   "probability tensor contains either `inf`, `nan` or element < "
                                   "0, or a row whose sum is 0")});
    const View work = call.Scratch(p.shape, compute);
    if (!replaces || samples == 1) {
      // Each category has a clock that rings after an exponential time, and the first to ring win.
      Operands operands = Positions(p.shape, generator, self);
      operands.insert(operands.begin(), {Ref("out", work), In("p", p), In("largest", largest)});
      Map(call, compute, p.shape,
          Formula("p / largest / -log1p(-random_open_unit(seed, offset + i))", "random.cl"),
          operands, 4);
      return Copy(call, to, Sort(call, work, dim, /*descending=*/true, samples).order);
    }
    Compute(call, compute, work, "p / largest", {In("p", p), In("largest", largest)});
    Scan(call, compute, Reducer::kSum, work, work, dim);
    Operands operands = Positions(to.shape, generator, self);
    operands.insert(operands.begin(),
                    {Ref("out", to), Ref("sums", Starts(work, dim)), Ref("p", Starts(p, dim)),
                     Long("stride", p.strides[dim]), Long("length", p.shape[dim])});
    Map(call, compute, to.shape, Body("random.cl", "DRAW_CATEGORY"), operands, 16);
  });
}

const PortableTable kRandom("Random numbers",
                            {
                                {"random_", Typed(AnyIntegers)},
                                {"random_.to", Typed(IntegersBelow)},
                                {"random_.from", Typed(IntegersBetween)},
                                {"randperm.generator_out", Typed(Permutation)},
                                {"exponential_", Typed(Exponential)},
                                {"geometric_", Typed(Geometric)},
                                {"cauchy_", Typed(Cauchy)},
                                {"log_normal_", Typed(LogNormal)},
                                {"bernoulli", Typed(NewCoins)},
                                {"bernoulli_.Tensor", Typed(Coins)},
                                {"normal.Tensor_Tensor", Typed(Normal<Tensor, Tensor>)},
                                {"normal.Tensor_float", Typed(Normal<Tensor, double>)},
                                {"normal.float_Tensor", Typed(Normal<double, Tensor>)},
                                {"multinomial", Typed(Multinomial)},
                            });

}  // namespace
}  // namespace tenon::portable
