#include "ops/fallback/widen_in_parts.h"

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <ATen/ops/_unique.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <tuple>

namespace tenon {
namespace {

using at::Tensor;
using IndexList = c10::List<std::optional<Tensor>>;
using Run = c10::function_ref<void()>;

constexpr int64_t kBagMax = 2;  // The mode of an embedding bag that only compares.
constexpr int64_t kElementsPerPart = 1 << 18;

bool Is16Bit(const Tensor& tensor) {
  return tensor.dtype() == at::kHalf || tensor.dtype() == at::kBFloat16;
}

bool IsIndex(const Tensor& index) {
  return index.dtype() == at::kLong || index.dtype() == at::kInt;
}

// Renumbers the rows that some indices name, from 0.
struct TouchedRows {
  // A padding row is counted in, so that it has a new number too.
  explicit TouchedRows(const Tensor& old_indices, int64_t old_padding = -1) {
    Tensor all = old_indices.reshape(-1);
    if (old_padding >= 0) all = at::cat({all, all.new_full({1}, old_padding)});
    std::tie(rows, all) = at::_unique(all.to(at::kLong), /*sorted=*/true, /*return_inverse=*/true);
    if (old_padding >= 0) padding = all[-1].item<int64_t>();
    indices =
        all.narrow(0, 0, old_indices.numel()).view(old_indices.sizes()).to(old_indices.dtype());
  }

  Tensor rows, indices;
  int64_t padding = -1;
};

// Whether they name few enough of `rows` for renumbering to pay.
bool AreFew(const Tensor& indices, int64_t rows) {
  return IsIndex(indices) && indices.numel() > 0 && indices.numel() < rows;
}

bool Sums(const Signature& signature, Stack& stack) {
  const c10::IValue *mode = signature.Find(stack, "mode"),
                    *sparse = signature.Find(stack, "sparse");
  return (mode == nullptr || mode->toInt() != kBagMax) &&
         (sparse == nullptr || !sparse->toBool() || signature.PositionOf("weight") >= 0);
}

TouchedRows Renumber(const Signature& signature, Stack& stack) {
  c10::IValue &indices = *signature.Find(stack, "indices"),
              &padding = *signature.Find(stack, "padding_idx");
  TouchedRows touched(indices.toTensor(), padding.toInt());
  indices = touched.indices;
  padding = touched.padding;
  return touched;
}

void ReadingTable(const Signature& signature, Stack& stack, Run run) {
  c10::IValue& table = *signature.Find(stack, "weight");
  if (Is16Bit(table.toTensor()) && table.toTensor().dim() == 2 && Sums(signature, stack) &&
      AreFew(signature.Find(stack, "indices")->toTensor(), table.toTensor().size(0))) {
    table = table.toTensor().index_select(0, Renumber(signature, stack).rows);
  }
  run();
}

void TableGradient(const Signature& signature, Stack& stack, Run run) {
  c10::IValue& count = *signature.Find(stack, "num_weights");
  const int64_t rows = count.toInt();
  if (!Is16Bit(signature.ArgumentsOn(stack)[0].toTensor()) || !Sums(signature, stack) ||
      !AreFew(signature.Find(stack, "indices")->toTensor(), rows)) {
    return run();
  }
  const Tensor touched = Renumber(signature, stack).rows;
  count = touched.numel();
  run();
  const Tensor part = stack.back().toTensor();
  stack.back() = part.new_zeros({rows, part.size(1)}).index_copy_(0, touched, part);
}

// Runs an in-place operator on the slices `rows` of its first argument.
void UpdateRows(const Signature& signature, Stack& stack, int64_t dim, const Tensor& rows,
                Run run) {
  c10::IValue& self = signature.ArgumentsOn(stack)[0];
  Tensor table = self.toTensor();
  self = table.index_select(dim, rows);
  run();
  stack.back() = table.index_copy_(dim, rows, stack.back().toTensor());
}

void IndexAdd(const Signature& signature, Stack& stack, Run run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor& self = given[0].toTensor();
  const int64_t dim = given[1].toInt();
  if (!Is16Bit(self) || self.dim() == 0 || !AreFew(given[2].toTensor(), self.size(dim)))
    return run();
  const TouchedRows touched(given[2].toTensor());
  given[2] = touched.indices;
  UpdateRows(signature, stack, dim, touched.rows, run);
}

// The gradient of table[indices].
void IndexPut(const Signature& signature, Stack& stack, Run run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor& self = given[0].toTensor();
  const c10::ArrayRef<c10::IValue> list = given[1].toListRef();
  if (!Is16Bit(self) || !given[3].toBool() || self.dim() == 0 || list.size() != 1 ||
      !list[0].isTensor() || !AreFew(list[0].toTensor(), self.size(0))) {
    return run();
  }
  const Tensor& index = list[0].toTensor();
  const TouchedRows touched(index.where(index.ge(0), index.add(self.size(0))));
  given[1] = IndexList({touched.indices});
  UpdateRows(signature, stack, 0, touched.rows, run);
}

// An optimizer's step with an embedding's sparse gradient.
void AddSparse(const Signature& signature, Stack& stack, Run run) {
  const std::span<c10::IValue> given = signature.ArgumentsOn(stack);
  const Tensor &self = given[0].toTensor(), &other = given[1].toTensor();
  if (!other.is_sparse() || self.is_sparse() || !Is16Bit(self) || other.dtype() != self.dtype() ||
      other.sizes() != self.sizes() || other.sparse_dim() != 1)
    return run();
  const Tensor sums = other.to(at::kFloat).coalesce(), rows = sums.indices()[0];
  given[1] = sums.values();
  UpdateRows(signature, stack, 0, rows, run);
}

// For softmax and its gradient, whose first `tensors` arguments share a shape.
template <int tensors>
void RowByRow(const Signature& signature, Stack& stack, Run run) {
  const std::span<c10::IValue> on_stack = signature.ArgumentsOn(stack);
  const Tensor x = on_stack[0].toTensor();
  if (!Is16Bit(x) || x.layout() != at::kStrided || x.is_nested() || x.dim() < 2 ||
      x.numel() <= kElementsPerPart || on_stack[tensors - 1].toTensor().sizes() != x.sizes()) {
    return run();
  }
  at::DimVector others(x.sizes());
  others[at::maybe_wrap_dim(on_stack[tensors].toInt(), x.dim())] = 0;
  const int64_t dim = std::ranges::max_element(others) - others.begin(), size = x.size(dim);
  // A part has rows enough for every thread.
  const int64_t step = at::get_num_threads() * (1 + kElementsPerPart / (x.numel() / size));
  const Stack given(on_stack.begin(), on_stack.end());
  stack.resize(stack.size() - given.size());
  Tensor out;
  for (int64_t start = 0; start < size; start += step) {
    for (int i = 0; i < std::ssize(given); ++i) {
      stack.push_back(i < tensors ? given[i].toTensor().slice(dim, start, start + step) : given[i]);
    }
    run();
    const Tensor part = torch::jit::pop(stack).toTensor();
    if (!out.defined()) out = part.new_empty(x.sizes());
    out.slice(dim, start, start + step).copy_(part);
  }
  stack.emplace_back(std::move(out));
}

// The negative log likelihood looks at one element in each row, so one column of those stands in
// for all the classes. Returns their places, or nothing if it has left the arguments alone.
std::optional<IndexList> PickTargets(const Signature& signature, Stack& stack) {
  c10::IValue &self = *signature.Find(stack, "self"), &target = *signature.Find(stack, "target");
  c10::IValue& ignore_index = *signature.Find(stack, "ignore_index");
  const c10::IValue& weight = *signature.Find(stack, "weight");
  const Tensor &x = self.toTensor(), &labels = target.toTensor();
  if (!Is16Bit(x) || x.dim() != 2 || x.numel() <= kElementsPerPart || labels.dtype() != at::kLong ||
      labels.sizes() != x.sizes().slice(0, 1) ||
      (weight.isTensor() && weight.toTensor().defined())) {
    return {};
  }
  const Tensor ignored = labels.eq(ignore_index.toInt()), classes = labels.masked_fill(ignored, 0);
  // The kernel names a target that is out of range.
  if (classes.lt(0).logical_or(classes.ge(x.size(1))).any().item<bool>()) return {};
  IndexList places({at::arange(x.size(0)), classes});
  self = x.index(places).unsqueeze(1);
  target = ignored.to(at::kLong);
  ignore_index = 1;
  return places;
}

void Loss(const Signature& signature, Stack& stack, Run run) {
  PickTargets(signature, stack);
  run();
}

void LossGradient(const Signature& signature, Stack& stack, Run run) {
  const Tensor self = signature.Find(stack, "self")->toTensor();
  const std::optional<IndexList> places = PickTargets(signature, stack);
  run();
  if (!places.has_value()) return;
  stack.back() =
      self.new_zeros(self.sizes()).index_put_(*places, stack.back().toTensor().squeeze(1));
}

constexpr WorkaroundRow kInParts[] = {
    {"aten::_embedding_bag", ReadingTable},
    {"aten::_embedding_bag_forward_only", ReadingTable},
    {"aten::_embedding_bag_per_sample_weights_backward", ReadingTable},
    {"aten::_embedding_bag_backward", TableGradient},
    {"aten::_embedding_bag_dense_backward", TableGradient},
    {"aten::embedding_dense_backward", TableGradient},
    {"aten::add_.Tensor", AddSparse},
    {"aten::index_add_", IndexAdd},
    {"aten::_index_put_impl_", IndexPut},
    {"aten::_softmax", RowByRow<1>},
    {"aten::_log_softmax", RowByRow<1>},
    {"aten::_softmax_backward_data", RowByRow<2>},
    {"aten::_log_softmax_backward_data", RowByRow<2>},
    {"aten::nll_loss_forward", Loss},
    {"aten::nll_loss_backward", LossGradient},
};

}  // namespace

Workaround InPartsFor(const Signature& signature) {
  return FindWorkaround(kInParts, signature.name);
}

}  // namespace tenon
