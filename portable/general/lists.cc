#include "portable/general/lists.h"

#include <algorithm>
#include <bit>
#include <map>
#include <span>

#include "portable/general/loops.h"
#include "portable/general/map.h"

namespace tenon::portable {
namespace {

// A launch has this many pointers. Tensors that lie in one allocation share one.
constexpr size_t kSlots = 24;
constexpr int kSlotShift = 56;

// Whether its elements fill a range of memory, in some order.
bool IsDense(const View& view) {
  const Loops loops(view.shape, {view.strides});
  return loops.sizes.size() == 1 && (loops.strides[0][0] == 1 || view.count() == 1);
}

// For each operand of a row: 1 or 0 for a view with that step, and 2 + k for the same view as
// operand k. Each comes with its dtype. Rows with one layout can share a launch.
using Layout = std::vector<std::pair<int64_t, TenonDtype>>;

// Empty for a row that cannot be walked by one index.
Layout LayoutOf(const Operands& row) {
  const View& leader = row[0].view;
  if (!IsDense(leader)) return {};
  Layout layout;
  for (const Operand& operand : row) {
    const View& view = operand.view;
    int64_t code = &view == &leader || view.rank() > 0;
    if (code == 1 && !(view.shape == leader.shape && view.HasStrides(leader.strides))) return {};
    for (int64_t k = std::ssize(layout) - 1; view && k >= 0; --k) {
      if (SameElements(row[k].view, view)) code = 2 + k;
    }
    layout.emplace_back(code, view.dtype);
  }
  return layout;
}

struct Job {
  TenonDtype compute;
  Code code;
  const Operands& shared;
  int64_t chunk;                         // A power of two.
  const Reduction* reduction = nullptr;  // Of each chunk, whose number the code has as `part`.
};

// Returns how many of the rows fitted.
size_t LaunchSome(Call& call, const Job& job, const Layout& layout,
                  std::span<const Operands* const> rows) {
  Program program(call, job.compute, /*specialised=*/true);
  std::vector<std::string> places;
  int64_t row_words = 1;
  for (const auto& [code, dtype] : layout) {
    std::string place;
    if (code >= 2) {
      place = places[code - 2];
    } else if (dtype == 0) {
      Append(place, "row[", row_words++, "]");
    } else {
      Append(place, "ref(row_base[", row_words++, "], ", program.Dtype(dtype), ", ",
             code == 1 ? "at" : "0", ")");
    }
    program.Pass((*rows[0])[places.size()], place);
    places.push_back(std::move(place));
  }
  for (const Operand& operand : job.shared) program.Pass(operand);
  if (job.reduction != nullptr) {
    program.Pass(DefineReducer(job.reduction->reducer));
    program.Define("TERM", job.reduction->term);
  }
  program.Argument("CHUNK_BITS", std::countr_zero(uint64_t(job.chunk)));
  program.Define("ROW_WORDS", row_words);
  program.Define("ROWS", program.next_word());

  const size_t capacity = std::max<int64_t>(program.room() - kSlots, 0) / row_words;
  std::vector<TenonMemory*> slots;
  size_t taken = 0;
  int64_t groups = 0;
  for (; taken < std::min(capacity, rows.size()) && slots.size() + row_words - 1 <= kSlots;
       ++taken) {
    const Operands& row = *rows[taken];
    program.Word(row[0].view.count());
    groups += CeilDiv(row[0].view.count(), job.chunk);
    for (size_t k = 0; k < row.size(); ++k) {
      const View& view = row[k].view;
      if (layout[k].first >= 2) continue;
      const int64_t slot = std::ranges::find(slots, view.memory) - slots.begin();
      if (view && slot == std::ssize(slots)) slots.push_back(view.memory);
      program.Word(view ? slot << kSlotShift | view.offset : program.WordOf(row[k]));
    }
  }
  DeclineUnless(taken > 0);
  for (size_t unused = (capacity - taken) * row_words; unused > 0; --unused) program.Word(0);
  slots.resize(kSlots, slots[0]);
  std::string names;
  for (TenonMemory* memory : slots) Append(names, "memory", program.Memory(memory), ", ");
  program.Define("SLOTS", "{", names, "}");
  program.Define("SLOT_SHIFT", kSlotShift);
  program.Define("SLOT_COUNT", int64_t{kSlots});
  program.Launch("lists.cl", job.code, groups);
  return taken;
}

// Returns the rows that have no layout.
std::vector<const Operands*> LaunchAll(Call& call, const Job& job,
                                       const std::vector<Operands>& rows) {
  std::map<Layout, std::vector<const Operands*>> alike;
  for (const Operands& row : rows) {
    if (row[0].view.count() > 0) alike[LayoutOf(row)].push_back(&row);
  }
  for (const auto& [layout, members] : alike) {
    for (std::span rest(members); !layout.empty() && !rest.empty();) {
      rest = rest.subspan(LaunchSome(call, job, layout, rest));
    }
  }
  return alike[{}];
}

int64_t ChunkFor(const Call& call) { return call.serial() ? 16384 : 64 * call.target().group_size; }

Operands Joined(Operands operands, const Operands& more) {
  operands.insert(operands.end(), more.begin(), more.end());
  return operands;
}

}  // namespace

void MapLists(Call& call, TenonDtype compute, const Code& code, const Operands& shared,
              const std::vector<Operands>& rows) {
  for (const Operands* row : LaunchAll(call, {compute, code, shared, ChunkFor(call)}, rows)) {
    Map(call, compute, row->front().view.shape, code, Joined(*row, shared));
  }
}

void ReduceLists(Call& call, TenonDtype compute, const Reduction& reduction, const Operands& shared,
                 const std::vector<View>& inputs, const std::vector<View>& outs) {
  const int64_t chunk = ChunkFor(call);
  int64_t parts = 0, longest = 1;
  for (const View& in : inputs) parts += CeilDiv(in.count(), chunk);
  View rest = call.Scratch({parts}, Wide(compute));
  std::vector<Operands> first, second;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const View &in = inputs[i], out = outs[i].As({}, {});
    const int64_t own = CeilDiv(in.count(), chunk);
    // The second step is one group for each tensor, which a very large one would keep too long.
    if (own == 0 || !IsDense(in) || own > (call.serial() ? 16 : 4) * chunk) {
      Reduce(call, compute, in.shape, Dims(in.rank(), 1), reduction,
             Joined({In("x", in), Ref("out", out)}, shared));
      continue;
    }
    first.push_back({In("x", in), Ref("out", rest.As({}, {}))});
    second.push_back({In("x", rest.Narrowed(0, 0, own)), Ref("out", out)});
    rest = rest.Narrowed(0, own, rest.shape[0] - own);
    longest = std::max(longest, own);
  }
  const Reduction of_parts{reduction.reducer, "x"};
  LaunchAll(call, {compute, {"put(out, part, total);"}, shared, chunk, &reduction}, first);
  LaunchAll(call,
            {compute,
             {std::string(reduction.finish)},
             shared,
             static_cast<int64_t>(std::bit_ceil(uint64_t(longest))),
             &of_parts},
            second);
}

}  // namespace tenon::portable
