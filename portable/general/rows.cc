#include "portable/general/rows.h"

#include <algorithm>
#include <bit>
#include <string>

#include "portable/general/loops.h"
#include "portable/general/map.h"

namespace tenon::portable {
namespace {

// An item adds a batch at a time, so this keeps it to 256 sums in a row.
constexpr int64_t kBatch = 8, kMostForAnItem = 256 * kBatch;

Dims AlongRows(Dims shape, const Dims& kept) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (kept[dim] != 1) shape[dim] = 1;
  }
  return shape;
}

// A row has one group at most, which is too little for a few long ones.
bool SuitsOneLaunch(const Call& call, const Loops& rows, const Loops& terms) {
  const int64_t each = CeilDiv(terms.count(), call.target().group_size);
  return !call.serial() && terms.count() > 0 && terms.strides[0].back() == 1 &&
         each <= (rows.count() >= call.busy_groups() / 4 ? kMostForAnItem : 4 * kBatch);
}

void InPasses(Call& call, TenonDtype compute, const View& out, const Dims& kept,
              const std::vector<Statistic>& statistics, std::string_view expression,
              Operands operands) {
  for (const Statistic& each : statistics) {
    const View values = each.kept ? each.kept : call.Scratch(kept, Wide(compute));
    const std::string finish = std::string("put(out, 0, ").append(each.value).append(");");
    operands.push_back(Ref("out", values));
    Reduce(call, compute, out.shape, kept, {each.reducer, each.term, finish}, operands);
    operands.back() = In(each.name, values);
  }
  Compute(call, compute, out, expression, operands);
}

}  // namespace

void MapRows(Call& call, TenonDtype compute, const View& out, const Dims& kept,
             const std::vector<Statistic>& statistics, std::string_view expression,
             Operands operands) {
  Operands all = operands;
  all.push_back(Ref("out", out));
  std::string keeps;
  for (const Statistic& each : statistics) {
    if (!each.kept) continue;
    all.push_back(Ref(&each == statistics.data() ? "first_kept" : "second_kept", each.kept));
    Append(keeps, "put(", all.back().name, ", 0, ", each.name, "); ");
  }
  const std::vector<Dims> strides = BroadcastStrides(out.shape, all);
  const Loops rows(kept, strides), terms(AlongRows(out.shape, kept), strides);
  if (!SuitsOneLaunch(call, rows, terms)) {
    return InPasses(call, compute, out, kept, statistics, expression, std::move(operands));
  }

  Program program(call, compute, out.count() >= kWorthSpecialising);
  const int64_t group = call.target().group_size, batch = program.specialised() ? kBatch : 1;
  const int64_t team =
      std::min<int64_t>(group, std::bit_ceil(uint64_t(CeilDiv(terms.count(), batch))));
  for (const Statistic& each : statistics) {
    const std::string which = &each == statistics.data() ? "FIRST" : "SECOND";
    program.Define(which, each.name);
    program.Define(which + "_IS_MAX", each.reducer == Reducer::kMax);
    program.Define(which + "_TERM", each.term);
    program.Define(which + "_VALUE", each.value);
  }
  program.Define("KEEP", keeps);
  program.Define("AHEAD", batch);
  if (out.count() <= INT32_MAX) program.Define("FEW_ELEMENTS");
  program.Argument("ROWS", rows.count());
  program.Argument("TERMS", terms.count());
  program.Argument("TEAM", team);
  rows.Describe(program, "KEPT", 3);
  terms.Describe(program, "REDUCED", 3);
  PassAll(program, all, strides);
  program.Launch("rows.cl", Formula(expression), CeilDiv(rows.count(), group / team));
}

}  // namespace tenon::portable
