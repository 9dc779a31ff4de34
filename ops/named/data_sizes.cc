#include "ops/named/data_sizes.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>

#include "ops/result_shapes.h"

namespace tenon {
namespace {

using at::Tensor;
using Found = std::optional<Stack>;

Tensor Model(c10::IntArrayRef sizes, c10::ScalarType dtype) {
  return at::detail::empty_meta(sizes, dtype);
}

int64_t CountSet(const Tensor& tensor) {
  return (tensor.dtype() == at::kBool ? tensor : tensor.ne(0)).sum().item<int64_t>();
}

// The largest element, if there are some and none is negative.
std::optional<int64_t> LargestCount(const Tensor& tensor) {
  if (!at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false) || tensor.numel() == 0 ||
      tensor.amin().item<int64_t>() < 0) {
    return std::nullopt;
  }
  const auto largest = tensor.amax().item<int64_t>();
  return largest < INT64_MAX ? std::optional(largest) : std::nullopt;
}

Found Nonzero(Arguments arguments) {
  const Tensor& self = arguments[0].toTensor();
  return Stack{Model({CountSet(self), self.dim()}, at::kLong)};
}

// Compiled code counts on ATen's layout for a new result.
void ByColumns(Arguments arguments, Stack& results) {
  const Tensor rows = results[0].toTensor();
  if (arguments.size() == 1 && rows.size(0) > 1 && rows.size(1) > 1) {
    results[0] = rows.new_empty_strided(rows.sizes(), {1, rows.size(0)}).copy_(rows);
  }
}

Found MaskedSelect(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(), &mask = arguments[1].toTensor();
  if (mask.dtype() != at::kBool || !at::are_expandable(self.sizes(), mask.sizes())) return {};
  const int64_t count = CountSet(mask.expand(at::infer_size(self.sizes(), mask.sizes())));
  return Stack{Model({count}, self.scalar_type())};
}

Found Bincount(Arguments arguments) {
  const Tensor &self = arguments[0].toTensor(),
               weights = arguments[1].toOptional<Tensor>().value_or(Tensor());
  const int64_t least = arguments[2].toInt();
  if (self.dim() != 1 || least < 0 || (weights.defined() && weights.sizes() != self.sizes())) {
    return {};
  }
  const std::optional<int64_t> largest = LargestCount(self);
  if (!largest.has_value()) return {};
  c10::ScalarType dtype = at::kLong;
  if (weights.defined()) dtype = weights.dtype() == at::kFloat ? at::kFloat : at::kDouble;
  return Stack{Model({std::max(*largest + 1, least)}, dtype)};
}

Found RepeatInterleave(Arguments arguments) {
  const Tensor& repeats = arguments[0].toTensor();
  const bool is_index = repeats.dtype() == at::kLong || repeats.dtype() == at::kInt;
  if (!arguments[1].isNone() || repeats.dim() != 1 || !is_index || !LargestCount(repeats))
    return {};
  return Stack{Model({repeats.sum().item<int64_t>()}, repeats.scalar_type())};
}

Found OneHot(Arguments arguments) {
  const Tensor& self = arguments[0].toTensor();
  if (arguments[1].toInt() != -1 || self.dtype() != at::kLong) return {};
  const std::optional<int64_t> largest = LargestCount(self);
  if (!largest.has_value()) return {};
  std::vector<int64_t> sizes = self.sizes().vec();
  sizes.push_back(*largest + 1);
  return Stack{Model(sizes, at::kLong)};
}

// A mask stands for one list of coordinates in each of its dimensions.
Found Index(Arguments arguments) {
  const Tensor& self = arguments[0].toTensor();
  c10::List<std::optional<Tensor>> plain;
  bool masked = false;
  for (const c10::IValue& each : arguments[1].toListRef()) {
    const Tensor index = each.toOptional<Tensor>().value_or(Tensor());
    if (!index.defined() || index.dtype() != at::kBool) {
      plain.push_back(each.toOptional<Tensor>());
      continue;
    }
    if (index.dim() == 0 || std::ssize(plain) + index.dim() > self.dim() ||
        self.sizes().slice(plain.size(), index.dim()) != index.sizes()) {
      return {};
    }
    plain.resize(plain.size() + index.dim(), Model({CountSet(index)}, at::kLong));
    masked = true;
  }
  if (!masked) return {};
  const std::optional<Inferred> inferred = InferResults(
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::index", "Tensor"), Stack{self, plain});
  return inferred.has_value() ? Found(inferred->results) : std::nullopt;
}

// The values, the inverse and the counts for the runs of equal slices along `dim`, or of elements.
Found Runs(const Tensor& self, std::optional<int64_t> dim) {
  if (self.numel() == 0 || self.is_complex() || (dim && (*dim < -self.dim() || *dim >= self.dim())))
    return {};
  const Tensor slices = dim ? self.transpose(0, *dim) : self.reshape(-1);
  const int64_t length = slices.size(0);
  int64_t runs = 1;
  if (length > 1) {
    const Tensor differ = slices.slice(0, 1).ne(slices.slice(0, 0, -1));
    runs += CountSet(dim ? differ.reshape({length - 1, -1}).any(1) : differ);
  }
  if (!dim.has_value()) {
    return Stack{Model({runs}, self.scalar_type()), Model(self.sizes(), at::kLong),
                 Model({runs}, at::kLong)};
  }
  std::vector<int64_t> sizes = self.sizes().vec();
  sizes[c10::maybe_wrap_dim(*dim, self.dim())] = runs;
  return Stack{Model(sizes, self.scalar_type()), Model({length}, at::kLong),
               Model({runs}, at::kLong)};
}

template <size_t kResults>
Found Unique(Arguments arguments) {
  const Tensor& self = arguments[0].toTensor();
  if (self.is_complex()) return {};
  Found found = Runs(std::get<0>(self.reshape(-1).sort()).view(self.sizes()), std::nullopt);
  if (found.has_value()) found->resize(kResults);
  return found;
}

template <size_t kDim>
Found Consecutive(Arguments arguments) {
  return Runs(arguments[0].toTensor(), arguments[kDim].toOptional<int64_t>());
}

// The kernel had room for the inverse and the counts, since it takes no tensor with no elements.
template <size_t kFirstFlag>
void DropUnasked(Arguments arguments, Stack& results) {
  for (size_t i = 1; i < results.size(); ++i) {
    if (!arguments[kFirstFlag + i - 1].toBool()) results[i].toTensor().resize_({0});
  }
}

constexpr DataSizes kTable[] = {
    {"aten::nonzero", Nonzero, ByColumns},
    {"aten::argwhere", Nonzero},
    {"aten::masked_select", MaskedSelect},
    {"aten::bincount", Bincount},
    {"aten::repeat_interleave.Tensor", RepeatInterleave, nullptr, "output_size"},
    {"aten::one_hot", OneHot, nullptr, "num_classes"},
    {"aten::index.Tensor", Index, nullptr, "indices"},
    {"aten::_unique", Unique<2>, DropUnasked<2>},
    {"aten::_unique2", Unique<3>, DropUnasked<2>},
    {"aten::unique_consecutive", Consecutive<3>, DropUnasked<1>},
    {"aten::unique_dim_consecutive", Consecutive<1>, DropUnasked<2>},
};

}  // namespace

const DataSizes* DataSizesOf(const c10::OperatorName& op) {
  const auto* found = std::ranges::find(kTable, c10::toString(op), &DataSizes::op);
  return found != std::end(kTable) ? found : nullptr;
}

}  // namespace tenon
