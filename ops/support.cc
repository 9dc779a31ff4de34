#include "ops/support.h"

#include <ATen/Context.h>
#include <tenon/ext/compile.h>
#include <tenon/ext/support.h>

#include <algorithm>
#include <cstring>

#include "device/driver/abi_growth.h"
#include "device/driver/current_device.h"
#include "device/driver/dtypes.h"
#include "device/driver/errors.h"
#include "device/driver/loader.h"
#include "device/driver/visible_devices.h"
#include "sdk/extensions.h"

namespace tenon {
namespace {

const TenonKernels* AnswersOf(const Driver& driver) {
  const auto support = FindExtension<TenonSupport>(driver.extensions, TENON_EXT_SUPPORT);
  return support.has_value() ? support->takes : nullptr;
}

}  // namespace

bool DeclinesAreWorthAvoiding() {
  const Driver* driver = LoadedDriver();
  return driver != nullptr && !driver->host_addressable && AnswersOf(*driver) != nullptr &&
         !FindExtension<TenonCompiler>(driver->extensions, TENON_EXT_COMPILE).has_value();
}

KernelQuestion::KernelQuestion(c10::Device device)
    : context_(UseDriver().context),
      launch_{.size = sizeof(TenonLaunch),
              .device = DriverIndex(ResolveDevice(device.index())),
              .label = "a question"},
      nowhere_{.size = sizeof(TenonBuffer), .device = launch_.device} {
  if (at::globalContext().deterministicAlgorithms()) launch_.flags = TENON_LAUNCH_DETERMINISTIC;
  if (const TenonKernels* theirs = AnswersOf(UseDriver())) {
    std::memcpy(&takes_, theirs, std::min(theirs->size, sizeof(takes_)));
  }
}

const TenonTensor* KernelQuestion::Tensor(c10::ScalarType dtype, c10::IntArrayRef shape,
                                          c10::IntArrayRef strides) {
  const std::optional<TenonDtype> code = ToDriverDtype(dtype);
  describable_ &= code.has_value() && shape.size() <= TENON_MAX_RANK;
  Described& kept = tensors_.emplace_back(TenonTensor{}, shape.vec(), strides.vec());
  kept.tensor = {.size = sizeof(TenonTensor),
                 .data = &nowhere_,
                 .dtype = code.value_or(0),
                 .rank = static_cast<int32_t>(shape.size()),
                 .shape = kept.shape.data(),
                 .strides = kept.strides.data()};
  return &kept.tensor;
}

// A question, like a call, must hold nothing that is newer than the driver.
bool KernelQuestion::CanBeSent(const void* entry, const void* arguments) const {
  const size_t kernel = static_cast<const char*>(entry) - reinterpret_cast<const char*>(&takes_);
  return describable_ && std::ranges::none_of(Additions(), [&](const Addition& addition) {
           return addition.minor > UseDriver().abi_minor && addition.kernel == kernel &&
                  addition.used_by != nullptr && addition.used_by(arguments);
         });
}

bool KernelQuestion::IsYes(TenonStatus answer) {
  if (answer == TENON_DECLINED) return false;
  Check(answer, "Asking whether a kernel would take a call");
  return true;
}

}  // namespace tenon
