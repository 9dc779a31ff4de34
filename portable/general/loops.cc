#include "portable/general/loops.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace tenon::portable {

std::vector<Dims> BroadcastStrides(const Dims& shape, const Operands& operands) {
  std::vector<Dims> all;
  all.reserve(operands.size());
  for (const Operand& operand : operands) {
    if (!operand.moves()) continue;
    const View& view = operand.view;
    Dims& strides = all.emplace_back(shape.size());
    const int64_t missing = std::ssize(shape) - view.rank();
    for (int dim = 0; dim < view.rank(); ++dim) {
      if (view.shape[dim] == 1) continue;
      if (dim + missing < 0 || view.shape[dim] != shape[dim + missing]) {
        throw std::logic_error("the operand " + std::string(operand.name) + " does not broadcast");
      }
      strides[dim + missing] = view.strides[dim];
    }
    if (view.count() == 0) strides = Dims(shape.size());
  }
  return all;
}

bool SameElements(const View& a, const View& b) {
  return a.memory == b.memory && a.offset == b.offset && a.dtype == b.dtype && a.shape == b.shape &&
         a.HasStrides(b.strides);
}

Loops::Loops(const Dims& shape, const std::vector<Dims>& all) : strides(all.size()) {
  const auto outside = [&](int64_t a, int64_t b) {
    for (const Dims& each : all) {
      if (each[a] != 0 && each[b] != 0 && each[a] != each[b]) {
        return std::abs(each[a]) > std::abs(each[b]);
      }
    }
    return false;
  };
  // An insertion sort, since that comparison is not transitive.
  Dims order;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 1) continue;
    order.push_back(dim);
    for (size_t i = order.size() - 1; i > 0 && outside(order[i], order[i - 1]); --i) {
      std::swap(order[i], order[i - 1]);
    }
  }
  for (const int64_t dim : order) {
    bool merges = !sizes.empty();
    for (size_t k = 0; merges && k < all.size(); ++k) {
      merges = strides[k].back() == all[k][dim] * shape[dim];
    }
    if (!merges) sizes.push_back(1);
    sizes[sizes.size() - 1] *= shape[dim];
    for (size_t k = 0; k < all.size(); ++k) {
      strides[k].resize(sizes.size());
      strides[k][sizes.size() - 1] = all[k][dim];
    }
  }
  if (!sizes.empty()) return;
  sizes.push_back(1);
  for (Dims& each : strides) each.push_back(0);
}

void Loops::Describe(Program& program, std::string_view name, int generic_rank) const {
  const int64_t own = std::ssize(sizes);
  const int64_t rank = program.specialised() ? own : CeilDiv(own, generic_rank) * generic_rank;
  const std::string prefix(name);
  program.Define(prefix + "_RANK", rank);
  program.Define(prefix + "_WORDS", program.next_word());
  for (int64_t dim = own - 1; dim >= own - rank; --dim) {
    program.Word(dim < 0 ? 1 : sizes[dim]);
    if (dim == own - 1) continue;
    for (const Dims& each : strides) program.Word(dim < 0 ? 0 : each[dim]);
  }
  std::string steps;
  for (const Dims& each : strides) Append(steps, program.Step(each.back()), ", ");
  program.Define(prefix + "_STEPS", "{", steps, "}");
}

void PassAll(Program& program, const Operands& operands, const std::vector<Dims>& strides) {
  program.Define("MOVING", std::ssize(strides));
  std::vector<std::pair<const Operand*, std::string>> placed;
  placed.reserve(strides.size());
  for (const Operand& operand : operands) {
    if (!operand.moves()) {
      program.Pass(operand);
      continue;
    }
    // A compiler vectorises an update in place only if it sees that the pointers are the same.
    const auto same = std::ranges::find_if(placed, [&](const auto& each) {
      return program.specialised() && operand.view.memory != nullptr &&
             SameElements(each.first->view, operand.view);
    });
    std::string place;
    if (same != placed.end()) {
      place = same->second;
    } else {
      Append(place, "AT(", std::ssize(placed), ")");
      if (operand.kind != Operand::kPosition) place = program.RefTo(operand.view, place);
    }
    program.Pass(operand, placed.emplace_back(&operand, std::move(place)).second);
  }
}

}  // namespace tenon::portable
