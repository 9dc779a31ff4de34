#include "ops/named/match.h"

#include <algorithm>

#include "device/driver/current_device.h"
#include "device/driver/loader.h"

namespace tenon {
namespace {

// Whether a kernel that does not take this argument can serve a call on `device` with that value.
bool GoesWithoutSaying(const c10::Argument& parameter, const c10::IValue& value,
                       c10::Device device) {
  if (value.isTensor()) return !value.toTensor().defined();
  if (value.isDevice()) {
    return value.toDevice().type() == kTenon &&
           ResolveDevice(value.toDevice().index()) == device.index();
  }
  if (parameter.name() == "layout" && value.isInt()) return value.toLayout() == at::kStrided;
  if (parameter.name() == "pin_memory" && value.isBool()) return !value.toBool();
  return value == *parameter.default_value();
}

bool SameType(const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); }

}  // namespace

Match::Match(NamedKernelEntry kernel, c10::FunctionSchema schema)
    : kernel_(std::move(kernel)),
      schema_(std::move(schema)),
      returns_new_(ReturnsNew(kernel_.schema)) {
  const std::vector<c10::Argument>&ours = schema_.arguments(), &returns = schema_.returns();
  // Whether the kernel writes to arguments what the operator returns.
  const bool appended = !returns_new_ && ReturnsNew(schema_) && !schema_.is_mutable();
  TORCH_CHECK(returns_new_ ? ReturnsNew(schema_) &&
                                 std::ranges::equal(returns, kernel_.schema.returns(), SameType)
                           : appended || ReturnsWritten(schema_),
              "it cannot give the results of the installed ", schema_);
  size_t results = 0;
  for (const c10::Argument& theirs : kernel_.schema.arguments()) {
    if (appended && Writes(theirs)) {
      TORCH_CHECK(results < returns.size() && SameType(returns[results], theirs), "its argument `",
                  theirs.name(), "` is no result of the installed ", schema_);
      sources_.emplace_back(ours.size() + results++);
      continue;
    }
    const std::optional<int> index = schema_.argumentIndexWithName(theirs.name());
    TORCH_CHECK(index ? SameType(ours[*index], theirs) && Writes(ours[*index]) == Writes(theirs)
                      : theirs.default_value().has_value() && !Writes(theirs),
                "its argument `", theirs.name(), "` does not fit the installed ", schema_);
    sources_.emplace_back(index);
  }
  TORCH_CHECK(!appended || results == returns.size(),
              "it lacks an argument for a result of the installed ", schema_);
  for (int index = 0; const c10::Argument& argument : ours) {
    if (!kernel_.schema.argumentIndexWithName(argument.name())) {
      TORCH_CHECK(argument.default_value() && !Writes(argument), "it lacks the argument `",
                  argument.name(), "` of the installed ", schema_);
      omitted_.push_back(index);
    }
    ++index;
  }
}

bool Match::Takes(Arguments arguments, c10::Device device) const {
  return std::ranges::all_of(omitted_, [&](int index) {
    return GoesWithoutSaying(schema_.arguments()[index], arguments[index], device);
  });
}

bool Match::Run(Arguments arguments, Stack& results, c10::Device device, const char* label) const {
  Stack theirs, none;
  for (const std::optional<size_t>& source : sources_) {
    if (!source.has_value()) {
      theirs.push_back(*kernel_.schema.arguments()[theirs.size()].default_value());
    } else {
      theirs.push_back(*source < arguments.size() ? arguments[*source]
                                                  : results[*source - arguments.size()]);
    }
  }
  return kernel_.Run(theirs, returns_new_ ? results : none, device, label) == nullptr;
}

}  // namespace tenon
