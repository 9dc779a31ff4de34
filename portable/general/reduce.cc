#include "portable/general/reduce.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "portable/general/loops.h"
#include "portable/general/views.h"

namespace tenon::portable {
namespace {

// Rounding errors grow with the number of terms that are added in a row.
constexpr int64_t kLongestRun = 256;
constexpr int64_t kSerialColumns = 256;
constexpr int64_t kAhead = 8;
// On a GPU so few terms lie in the cache, and a launch costs more than to read them out of order.
constexpr int64_t kFewTerms = 1 << 18;

Dims ReducedShape(Dims shape, const Dims& kept) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (kept[dim] != 1) shape[dim] = 1;
  }
  return shape;
}

// How reduce.cl shares out the work.
struct Plan {
  Plan(const Call& call, const Loops& kept, const Loops& reduced, bool indexed)
      : results(kept.count()), terms(reduced.count()) {
    specialised = results * terms >= kWorthSpecialising;
    // The first operand that moves both ways says which way is along memory.
    for (size_t k = 0; specialised && k < kept.strides.size(); ++k) {
      const int64_t across = kept.strides[k].back(), along = reduced.strides[k].back();
      if (across == 0 || along == 0) continue;
      by_columns = std::abs(across) <= std::abs(along) && kept.sizes.back() >= 8;
      break;
    }
    const int64_t group = call.target().group_size;
    if (!call.serial() && terms > 32 && results * terms <= kFewTerms) by_columns = false;
    if (by_columns) {
      lanes = call.serial() ? kSerialColumns : 1;
      const int64_t groups = CeilDiv(results, lanes * group);
      slice = std::clamp<int64_t>(terms * groups / call.busy_groups(), 32, kLongestRun);
      if (!call.serial()) slice -= slice % kAhead;
    } else {
      lanes = call.serial() && specialised && !indexed ? 16 : 1;
      team = std::min<int64_t>(
          group, std::bit_ceil(uint64_t(CeilDiv(terms, specialised ? 2 * kAhead : 4))));
      slice = kLongestRun * team * (call.serial() && (indexed || !specialised) ? 8 : lanes);
      // A few long rows would leave most of a GPU idle.
      const int64_t share = results * terms / (2 * call.busy_groups() * group * kAhead) * kAhead;
      if (!call.serial()) slice = team * std::clamp<int64_t>(share, 32, kLongestRun);
    }
    parts = std::max<int64_t>(CeilDiv(terms, slice), 1);
  }

  int64_t results, terms, lanes, team = 1, slice, parts;
  bool specialised, by_columns = false;
};

// With several parts, `finish` runs for each, and has its number as `part`.
void Launch(Call& call, TenonDtype compute, const Dims& shape, const Dims& kept, const Plan& plan,
            const Reduction& reduction, const Operands& operands) {
  const std::vector<Dims> strides = BroadcastStrides(shape, operands);
  const Loops outer(kept, strides);
  Program program(call, compute, plan.specialised);
  program.Pass(DefineReducer(reduction.reducer));
  program.Define("INDEXED", reduction.indexed);
  program.Define("BY_COLUMNS", plan.by_columns);
  program.Define("LANES", plan.lanes);
  program.Define("TERM", reduction.term);
  if (!call.serial() && plan.specialised) program.Define("AHEAD", kAhead);
  if (!call.serial() && plan.results * plan.terms <= INT32_MAX) program.Define("FEW_ELEMENTS");
  const int64_t width = outer.sizes.back();
  const int64_t units =
      plan.by_columns ? plan.results / width * CeilDiv(width, plan.lanes) : plan.results;
  const int64_t work = std::clamp<int64_t>(plan.terms, 1, plan.slice) *
                       (plan.by_columns ? std::min(width, plan.lanes) : 1);
  const int64_t rounds = call.serial() ? CeilDiv(16384, work + 16) : 1;
  program.Argument("UNITS", units);
  program.Argument("TERMS", plan.terms);
  program.Argument("SLICE", plan.slice);
  program.Argument("PARTS", plan.parts);
  program.Argument("TEAM", plan.team);
  program.Argument("ROUNDS", rounds);
  outer.Describe(program, "KEPT", 3);
  Loops(ReducedShape(shape, kept), strides).Describe(program, "REDUCED", 3);
  PassAll(program, operands, strides);
  program.Launch("reduce.cl", {std::string(reduction.finish)},
                 CeilDiv(units * plan.parts, rounds * call.target().group_size / plan.team));
}

bool Varies(const Operand& operand, const Dims& kept) {
  const Dims& own = operand.view.shape;
  for (size_t back = 1; back <= std::min(own.size(), kept.size()); ++back) {
    if (own[own.size() - back] != 1 && kept[kept.size() - back] == 1) return true;
  }
  return false;
}

}  // namespace

void Reduce(Call& call, TenonDtype compute, const Dims& shape, const Dims& kept,
            const Reduction& reduction, const Operands& operands) {
  if (drivers::CountOf(kept) == 0) return;
  const std::vector<Dims> strides = BroadcastStrides(shape, operands);
  const Dims reduced = ReducedShape(shape, kept);
  const Plan plan(call, Loops(kept, strides), Loops(reduced, strides), reduction.indexed);
  if (plan.parts == 1) return Launch(call, compute, shape, kept, plan, reduction, operands);

  // The parts' totals lie along one of the reduced dimensions, and are reduced in turn.
  const int dim = std::ranges::max_element(reduced) - reduced.begin();
  const Dims parts_shape = With(kept, dim, plan.parts);
  Dims order(kept.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(),
                        [&](int64_t each) { return (each == dim) == plan.by_columns; });
  const View totals = call.Scratch(parts_shape, Wide(compute), order);
  const View indices = reduction.indexed ? call.Scratch(parts_shape, TENON_INT64, order) : View();
  Operands first = operands, second = {In("part_total", totals)};
  first.push_back(Ref("totals", Starts(totals, dim)));
  first.push_back(Long("part_stride", totals.strides[dim]));
  Reduction of_terms = reduction, of_parts = reduction;
  of_terms.finish = "put(totals, part * part_stride, total);";
  of_parts.term = "part_total";
  if (reduction.indexed) {
    first.push_back(Ref("bests", Starts(indices, dim)));
    second.push_back(Index("index", indices));
    of_terms.finish =
        "put(totals, part * part_stride, total); put_long(bests, part * part_stride, best);";
  }
  Launch(call, compute, shape, kept, plan, of_terms, first);
  std::ranges::copy_if(operands, std::back_inserter(second),
                       [&](const Operand& operand) { return !Varies(operand, kept); });
  Reduce(call, Wide(compute), parts_shape, kept, of_parts, second);
  call.Release(totals);
  call.Release(indices);
}

View Reduced(Call& call, TenonDtype compute, const Dims& shape, const Dims& kept,
             const Reduction& reduction, Operands operands) {
  const View out = call.Scratch(kept, Wide(compute));
  operands.push_back(Ref("out", out));
  Reduce(call, compute, shape, kept, reduction, operands);
  return out;
}

}  // namespace tenon::portable
