#include "ops/float8/moves.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <string_view>

#include "ops/signature.h"

namespace tenon {
namespace {

constexpr std::string_view kFamilies[] = {
    "_index_put_impl", "_stack",         "cat",           "fill",        "flip",
    "gather",          "index",          "index_copy",    "index_fill",  "index_select",
    "masked_fill",     "masked_scatter", "masked_select", "narrow_copy", "roll",
    "scatter",         "take",           "where",         "zero"};
// Their arguments that hold elements, and not indices or masks.
constexpr std::string_view kElements[] = {"self", "tensors", "other",  "source",
                                          "src",  "value",   "values", "out"};

// The CPU's kernel rounds it, or refuses one that is out of range.
int64_t ByteOf(const at::Scalar& value, at::ScalarType dtype) {
  return at::empty({2}, at::TensorOptions(at::kCPU).dtype(dtype))
      .fill_(value)
      .view(at::kByte)
      .const_data_ptr<uint8_t>()[0];
}

class AsBytes {
 public:
  AsBytes(const Signature& signature, Adapter adapter)
      : adapter_(std::move(adapter)), accumulate_(signature.PositionOf("accumulate")) {
    for (const std::string_view name : kElements) {
      if (const int position = signature.PositionOf(name); position >= 0) {
        elements_.push_back(position);
      }
    }
    out_ = signature.PositionOf("out");
  }

  bool operator()(std::span<const c10::IValue> arguments, Stack& results) const {
    const std::optional<at::ScalarType> dtype = Float8Of(arguments);
    if (!dtype.has_value()) return adapter_(arguments, results);
    Stack bytes(arguments.begin(), arguments.end());
    for (const int position : elements_) {
      c10::IValue& value = bytes[position];
      value = value.isScalar()
                  ? c10::IValue(ByteOf(value.toScalar(), *dtype))
                  : MapTensors(value, [](const at::Tensor& each) { return each.view(at::kByte); });
    }
    if (!adapter_(bytes, results)) return false;
    if (out_ >= 0) {
      const at::Tensor &out = arguments[out_].toTensor(), &written = bytes[out_].toTensor();
      if (out.sizes() != written.sizes()) {
        out.as_strided_(written.sizes(), written.strides(), written.storage_offset());
      }
    }
    for (c10::IValue& result : results) result = result.toTensor().view(*dtype);
    return true;
  }

 private:
  // The 8-bit float that all the elements have, if they are only moved.
  std::optional<at::ScalarType> Float8Of(std::span<const c10::IValue> arguments) const {
    std::optional<at::ScalarType> dtype;
    bool alike = accumulate_ < 0 || !arguments[accumulate_].toBool();
    for (size_t i = 0; alike && i < elements_.size(); ++i) {
      ForEachTensor(arguments[elements_[i]], [&](const at::Tensor& each) {
        if (!dtype.has_value()) dtype = each.scalar_type();
        alike = alike && c10::isFloat8Type(*dtype) && each.dtype() == *dtype && !each.is_neg();
      });
    }
    return alike ? dtype : std::nullopt;
  }

  Adapter adapter_;
  int accumulate_, out_;
  std::vector<int> elements_;
};

}  // namespace

Adapter MovingFloat8AsBytes(const c10::FunctionSchema& schema, Adapter adapter) {
  const std::string family = FamilyOf(schema.name().substr(std::size("aten::") - 1));
  if (std::ranges::count(kFamilies, family) == 0 || schema.argumentIndexWithName("reduce")) {
    return adapter;
  }
  return AsBytes(Signature(schema), std::move(adapter));
}

}  // namespace tenon
