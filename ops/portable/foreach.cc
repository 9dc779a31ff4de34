// The `_foreach_` operators, in a few launches. What these decline runs tensor by tensor.
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>

#include "ops/portable/common.h"
#include "ops/portable/formulas.h"
#include "ops/signature.h"
#include "ops/tensors.h"
#include "portable/general/lists.h"

namespace tenon::portable {
namespace {

using Tensors = std::vector<Tensor>;
constexpr std::string_view kPrefix = "_foreach_";

// Whether the rows can run at the same time: written[i] shares no memory with any other tensor,
// unless that is the same view in row i.
bool Independent(const Tensors& written, const std::vector<Tensors>& lists, const Tensors& shared) {
  struct Range {
    const char *begin, *end;
    bool written;
  };
  std::vector<Range> ranges;
  const auto add = [&](const Tensor& tensor, bool is_written) {
    if (tensor.numel() == 0 || tensor.is_cpu()) return;
    const auto* begin = static_cast<const char*>(PlaceOf(tensor).address);
    ranges.push_back({begin, begin + SpanOf(tensor).bytes(), is_written});
  };
  for (size_t i = 0; i < written.size(); ++i) {
    // A lazy clone shares its source's bytes only until it is written.
    Materialize(written[i]);
    add(written[i], true);
    for (const Tensors& list : lists) {
      if (!SameView(list[i], written[i])) add(list[i], false);
    }
  }
  for (const Tensor& tensor : shared) add(tensor, false);
  std::ranges::sort(ranges, {}, &Range::begin);
  const char *reach = nullptr, *written_reach = nullptr;
  for (const Range& range : ranges) {
    if (range.begin < (range.written ? reach : written_reach)) return false;
    reach = std::max(reach, range.end);
    if (range.written) written_reach = std::max(written_reach, range.end);
  }
  return true;
}

bool IsPlain(const Tensor& tensor) { return Is(tensor, kReals) && tensor.layout() == at::kStrided; }

// As CUDA's kernels do.
void BumpVersions(const Tensors& tensors) {
  for (const Tensor& tensor : tensors) tensor.unsafeGetTensorImpl()->bump_version();
}

// An argument of a call.
struct Column {
  Tensors tensors;
  std::vector<Scalar> numbers;  // One for each row, or one for all.
  Tensor single;                // On the device, with no dimensions.
};

std::optional<Column> ColumnOf(const c10::IValue& value, size_t rows) {
  Column column;
  if (value.isTensorList()) {
    column.tensors = value.toTensorVector();
  } else if (value.isList()) {
    for (const c10::IValue& each : value.toListRef()) column.numbers.push_back(each.toScalar());
  } else if (!value.isTensor()) {
    return Column{.numbers = {value.toScalar()}};
  } else if (const Tensor& tensor = value.toTensor(); tensor.dim() == 0) {
    return tensor.is_cpu() ? Column{.numbers = {tensor.item()}} : Column{.single = tensor};
  } else if (tensor.is_cpu() && tensor.dim() == 1) {
    for (const Tensor& each : tensor.unbind()) column.numbers.push_back(each.item());
  }
  return column.tensors.size() + column.numbers.size() == rows ? std::optional(column)
                                                               : std::nullopt;
}

// Whether row i needs no type promotion, and no error.
bool Takes(const Pointwise& row, const std::vector<Column>& columns, const Tensor& leader,
           size_t i) {
  const ScalarType dtype = leader.scalar_type();
  const bool floating = leader.is_floating_point();
  if (!IsPlain(leader) || (floating ? row.floating : row.whole) == nullptr ||
      (dtype == at::kBool && !(row.traits & Pointwise::kTakesBool))) {
    return false;
  }
  return std::ranges::all_of(columns, [&](const Column& column) {
    if (column.single.defined())
      return floating && leader.dim() > 0 ? IsPlain(column.single) : column.single.dtype() == dtype;
    if (!column.tensors.empty())
      return IsPlain(column.tensors[i]) && Alike(column.tensors[i], leader);
    const Scalar& number = column.numbers[std::min(i, column.numbers.size() - 1)];
    // A negative number fits uint8 by wrapping, which a comparison would not see.
    return !number.isBoolean() && (floating || number.isIntegral(/*includeBool=*/false)) &&
           Fits(number, dtype) && (dtype != at::kByte || number.toLong() >= 0);
  });
}

bool MapAll(const Pointwise& row, const Names& names, bool in_place,
            std::span<const c10::IValue> arguments, std::vector<c10::IValue>& results) {
  // Past the row's own arguments there can only be clone's memory format.
  if (arguments.size() > names.all.size() && !arguments.back().isNone()) return false;
  const Tensors leaders =
      std::ranges::find_if(arguments, &c10::IValue::isTensorList)->toTensorVector();
  std::vector<Column> columns;
  std::vector<Tensors> lists;
  Tensors singles;
  for (size_t k = 0; k < names.all.size(); ++k) {
    const auto column =
        ColumnOf(k < arguments.size() ? arguments[k] : c10::IValue(1), leaders.size());
    if (!column || leaders.empty()) return false;
    columns.push_back(*column);
    if (!column->tensors.empty()) lists.push_back(column->tensors);
    if (column->single.defined()) singles.push_back(column->single);
  }
  for (size_t i = 0; i < leaders.size(); ++i) {
    if (!Takes(row, columns, leaders[i], i)) return false;
  }
  if (in_place && !Independent(leaders, lists, singles)) return false;
  Tensors outs = leaders;
  if (!in_place)
    std::ranges::transform(leaders, outs.begin(), [](auto& x) { return at::empty_like(x); });
  const bool ran = Run(outs, [&](Call& call) {
    Operands shared;
    const auto is_shared = [](const Column& each) {
      return each.single.defined() || each.numbers.size() == 1;
    };
    for (size_t k = 0; k < columns.size(); ++k) {
      const Column& column = columns[k];
      if (!is_shared(column)) continue;
      shared.push_back(column.single.defined() ? In(names.all[k], column.single)
                                               : Number(names.all[k], column.numbers[0]));
    }
    std::map<TenonDtype, std::vector<Operands>> rows;
    for (size_t i = 0; i < outs.size(); ++i) {
      Operands& operands = rows[Wide(outs[i])].emplace_back();
      operands.reserve(1 + columns.size());
      operands.push_back(Ref("out", outs[i]));
      for (size_t k = 0; k < columns.size(); ++k) {
        const Column& column = columns[k];
        if (is_shared(column)) continue;
        operands.push_back(column.tensors.empty() ? Number(names.all[k], column.numbers[i])
                                                  : In(names.all[k], column.tensors[i]));
      }
    }
    for (const auto& [compute, alike] : rows) {
      MapLists(call, compute,
               Formula(compute == TENON_INT64 ? row.whole : row.floating, "formulas.cl"), shared,
               alike);
    }
  });
  if (ran && in_place) BumpVersions(outs);
  if (ran && !in_place) results.emplace_back(outs);
  return ran;
}

Adapter FromTable(const c10::FunctionSchema& schema) {
  if (schema.arguments().back().is_out()) return nullptr;
  const std::string family =
      FamilyOf(schema.name().substr(schema.name().find(kPrefix) + kPrefix.size()));
  const Pointwise* row = &*std::ranges::find(PointwiseTable(), family, &Pointwise::family);
  return [row, names = Names(row->names), in_place = schema.is_mutable()](auto arguments,
                                                                          auto& results) {
    return MapAll(*row, names, in_place, arguments, results);
  };
}

bool CopyAll(const Tensors& outs, const Tensors& sources, bool /*non_blocking*/) {
  const auto fits = [](const Tensor& out, const Tensor& in) {
    return IsPlain(out) && IsPlain(in) && out.sizes() == in.sizes();
  };
  if (outs.empty() || !std::ranges::equal(outs, sources, fits) || !Independent(outs, {sources}, {}))
    return false;
  const bool ran = Run(outs, [&](Call& call) {
    std::map<TenonDtype, std::vector<Operands>> rows;
    for (size_t i = 0; i < outs.size(); ++i) {
      View out = ViewOf(outs[i]), in = ViewOf(sources[i]);
      if (out.dtype == in.dtype) out = Bits(out), in = Bits(in);
      rows[std::max(Wide(out.dtype), Wide(in.dtype))].push_back({Ref("out", out), In("x", in)});
    }
    for (const auto& [compute, alike] : rows) MapLists(call, compute, Formula("x"), {}, alike);
  });
  if (ran) BumpVersions(outs);
  return ran;
}

std::optional<Tensors> ReduceAll(const Tensors& inputs, const Reduction& reduction, double p,
                                 std::optional<ScalarType> dtype, Dtypes dtypes) {
  Tensors outs;
  for (const Tensor& in : inputs) {
    const ScalarType own = in.scalar_type(), result = dtype.value_or(own);
    if (!IsPlain(in) || !IsIn(own, dtypes) || !IsIn(result, dtypes) ||
        at::promoteTypes(own, result) != result ||
        (in.numel() == 0 && reduction.reducer != Reducer::kSum)) {
      return {};
    }
    outs.push_back(NewTensor(in, {}, result));
  }
  if (outs.empty()) return {};
  const bool ran = Run(outs, [&](Call& call) {
    std::map<TenonDtype, std::pair<std::vector<View>, std::vector<View>>> groups;
    for (size_t i = 0; i < outs.size(); ++i) {
      auto& [ins, results] = groups[Wide(outs[i])];
      ins.push_back(ViewOf(inputs[i]));
      results.push_back(ViewOf(outs[i]));
    }
    for (const auto& [compute, views] : groups) {
      ReduceLists(call, compute, reduction, {Number("p", p)}, views.first, views.second);
    }
  });
  return ran ? std::optional(outs) : std::nullopt;
}

template <bool takes_root>
std::optional<Tensors> Norms(const Tensors& inputs, const Scalar& order,
                             std::optional<ScalarType> dtype) {
  const double p = order.isComplex() ? 0 : order.toDouble();
  if (!(p > 0) || (std::isinf(p) && !takes_root)) return {};
  Reduction reduction = {std::isinf(p) ? Reducer::kMax : Reducer::kSum, "fabs(x)"};
  if (p != 1 && !std::isinf(p)) {
    reduction.term = p == 2 ? "x * x" : "pow(fabs(x), p)";
    if (takes_root)
      reduction.finish = p == 2 ? "put(out, 0, sqrt(total));" : "put(out, 0, pow(total, 1 / p));";
  }
  return ReduceAll(inputs, reduction, p, dtype, kFloats);
}

std::optional<Tensors> Maxima(const Tensors& inputs) {
  return ReduceAll(inputs, {Reducer::kMax, "x"}, 0, {}, kReals);
}

std::vector<std::string> Families() {
  std::vector<std::string> families;
  for (const char* name :
       {"abs",       "acos",      "add",     "addcdiv", "addcmul", "asin",   "atan", "ceil",
        "clamp_max", "clamp_min", "clone",   "cos",     "cosh",    "div",    "erf",  "erfc",
        "exp",       "expm1",     "floor",   "frac",    "lerp",    "lgamma", "log",  "log10",
        "log1p",     "log2",      "maximum", "minimum", "mul",     "neg",    "pow",  "reciprocal",
        "round",     "rsqrt",     "sigmoid", "sign",    "sin",     "sinh",   "sqrt", "sub",
        "tan",       "tanh",      "trunc",   "zero"}) {
    families.push_back(std::string(kPrefix) + name);
  }
  return families;
}

const PortableTable kFormulas("Lists of tensors", Families(), FromTable);
const PortableTable kOthers("Lists of tensors", {
                                                    {"_foreach_copy_", Typed(CopyAll)},
                                                    {"_foreach_max", Typed(Maxima)},
                                                    {"_foreach_norm.Scalar", Typed(Norms<true>)},
                                                    {"_foreach_powsum.Scalar", Typed(Norms<false>)},
                                                });

}  // namespace
}  // namespace tenon::portable
