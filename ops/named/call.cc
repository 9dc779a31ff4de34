#include "ops/named/call.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "device/core_services.h"
#include "device/driver/dtypes.h"
#include "device/driver/errors.h"
#include "device/generator.h"
#include "device/stream/trace.h"
#include "ops/kernels/common.h"

namespace tenon {
namespace {

const c10::Type& WithoutOptional(const c10::Type& type) {
  return type.kind() == c10::TypeKind::OptionalType ? *type.containedTypes()[0] : type;
}

bool Overlap(const Tensor& a, const Tensor& b) {
  // Spans that meet may still be interleaved views, as those of one flat buffer are.
  if (Apart(a, b)) return false;
  const at::MemOverlapStatus status = at::get_overlap_status(a, b);
  return SameView(a, b) || status == at::MemOverlapStatus::Full ||
         status == at::MemOverlapStatus::Partial;
}

// The descriptors of a call's arguments. Add returns false for one that the ABI cannot describe.
class Descriptors {
 public:
  Descriptors(c10::Device device, const std::vector<Tensor>& written)
      : device_(device), written_(written), call_(device) {
    for (const Tensor& tensor : written) call_.Out(tensor);
  }

  bool Add(const c10::Type& declared, const c10::IValue& value, bool written) {
    const c10::Type& type = WithoutOptional(declared);
    if (type.kind() == c10::TypeKind::GeneratorType) return AddPositions(value);
    if (value.isNone()) return Append({});
    if (value.isTensor()) return AddTensor(value.toTensor(), written);
    if (value.isString()) return Append({.string = value.toStringRef().c_str()});
    if (value.isList()) return AddList(*type.containedTypes()[0], value.toListRef(), written);
    // torch's own numbers for these may change between its releases.
    if (type.kind() == c10::TypeKind::LayoutType ||
        type.kind() == c10::TypeKind::MemoryFormatType) {
      return false;
    }
    if (type.kind() == c10::TypeKind::ScalarTypeType) {
      const std::optional<TenonDtype> dtype = ToDriverDtype(value.toScalarType());
      return dtype.has_value() && Append({.scalar = call_.Constant(*dtype)});
    }
    return (value.isInt() || value.isDouble() || value.isBool() || value.isComplexDouble()) &&
           Append({.scalar = call_.Constant(value.toScalar())});
  }

  const std::vector<const TenonArgument*>& list() const { return list_; }

 private:
  bool Append(TenonArgument argument) {
    argument.size = sizeof(argument);
    list_.push_back(call_.Keep(argument));
    return true;
  }

  bool AddTensor(Tensor tensor, bool written) {
    if (!tensor.defined()) return Append({});
    if (tensor.layout() != at::kStrided || tensor.dim() > TENON_MAX_RANK) return false;
    if (tensor.is_cpu()) {
      tensor = copies_.emplace_back(tensor.to(device_, /*non_blocking=*/!tensor.is_pinned()));
    } else if (!written && !std::ranges::all_of(
                               written_, [&](const Tensor& out) { return Apart(out, tensor); })) {
      // Nothing says in what order the kernel reads and writes.
      tensor = copies_.emplace_back(tensor.clone());
    }
    const TenonTensor* described = call_.In(tensor);
    return described->size != 0 && Append({.tensor = described});
  }

  bool AddList(const c10::Type& type, c10::ArrayRef<c10::IValue> values, bool written) {
    const auto count = static_cast<int64_t>(values.size());
    if (type.kind() == c10::TypeKind::IntType || type.kind() == c10::TypeKind::SymIntType ||
        type.kind() == c10::TypeKind::BoolType) {
      auto* integers = call_.Keep<int64_t>(0, count + 1);
      std::ranges::transform(values, integers,
                             [](const c10::IValue& each) { return each.toScalar().toLong(); });
      return Append({.integers = integers, .integer_count = count});
    }
    Append({.scalar = call_.Constant(count)});
    return std::ranges::all_of(values, [&](const auto& each) { return Add(type, each, written); });
  }

  bool AddPositions(const c10::IValue& generator) {
    int64_t count = 0;
    for (const Tensor& tensor : written_) count += tensor.numel();
    const RandomState state =
        DrawPositions(generator.toOptional<at::Generator>(), device_.index(), count);
    auto* pair = call_.Keep(static_cast<int64_t>(state.seed), 2);
    pair[1] = static_cast<int64_t>(state.offset);
    return Append({.integers = pair, .integer_count = 2});
  }

  c10::Device device_;
  const std::vector<Tensor>& written_;
  KernelCall call_;
  std::vector<Tensor> copies_;
  std::vector<const TenonArgument*> list_;
};

}  // namespace

std::vector<Tensor> WrittenTensors(const c10::FunctionSchema& schema, Arguments arguments) {
  std::vector<Tensor> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!Writes(schema.arguments()[i])) continue;
    ForEachTensor(arguments[i], [&](const Tensor& tensor) { written.push_back(tensor); });
  }
  return written;
}

bool AnyTensor(Arguments arguments, bool (*test)(const Tensor&)) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const Tensor& tensor) { found = found || test(tensor); });
  }
  return found;
}

bool NeedsGradient(const Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

void BumpVersions(const c10::FunctionSchema& schema, Arguments arguments) {
  for (const Tensor& tensor : WrittenTensors(schema, arguments)) {
    tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void ReturnWritten(const Signature& signature, Stack& stack) {
  const std::span<c10::IValue> arguments = signature.ArgumentsOn(stack);
  Stack results;
  for (const int argument : signature.results) results.push_back(arguments[argument]);
  stack.resize(stack.size() - arguments.size());
  std::ranges::move(results, std::back_inserter(stack));
}

void RequireWrittenResults(const c10::FunctionSchema& schema) {
  TORCH_CHECK(std::ranges::any_of(schema.arguments(), Writes) &&
                  std::ranges::count(Signature(schema).results, -1) == 0,
              "a named kernel must write its results to arguments, marked as in `Tensor(a!) out`, "
              "and return only those");
}

const char* NamedKernelEntry::Run(Arguments arguments, c10::Device device,
                                  const char* label) const {
  const std::vector<Tensor> written = WrittenTensors(schema, arguments);
  for (auto tensor = written.begin(); tensor != written.end(); ++tensor) {
    if (tensor->numel() == 0) return "a tensor that it writes has no elements";
    const auto overlaps = [&](const Tensor& other) { return Overlap(*tensor, other); };
    if (!Writable(*tensor) || std::any_of(written.begin(), tensor, overlaps)) {
      return "elements that it writes share memory";
    }
  }
  Descriptors descriptors(device, written);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    if (!descriptors.Add(*argument.real_type(), arguments[i], Writes(argument))) {
      return "the driver ABI cannot describe an argument's type, dtype or rank";
    }
  }
  const Stream stream = Stream::Current(device.index());
  const ScratchScope scratch(stream);
  TracedWork traced(stream, label, WorkKind::kDriver);
  const TenonStatus status =
      function(UseDriver().context, KernelLaunch(stream, label).get(), descriptors.list().data(),
               static_cast<int32_t>(descriptors.list().size()));
  if (status != TENON_OK) traced.Drop();
  if (status == TENON_DECLINED) return "the driver declined these arguments";
  Check(status, label);
  return nullptr;
}

}  // namespace tenon
