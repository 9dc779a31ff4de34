#include "device/driver/abi_growth.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

namespace tenon {
namespace {

// Kernels differ only in what their last argument points to.
using AnyKernel = TenonStatus (*)(TenonContext*, const TenonLaunch*, const void*);
constexpr size_t kSlots = sizeof(TenonKernels) / sizeof(AnyKernel);

struct Screened {
  AnyKernel kernel;
  std::vector<const Addition*> unknown;
};
// Never destroyed, as the driver is not.
auto& screened = *new std::array<Screened, kSlots>;

template <size_t slot>
TenonStatus Screen(TenonContext* context, const TenonLaunch* launch, const void* arguments) {
  for (const Addition* addition : screened[slot].unknown) {
    if (addition->used_by(arguments)) return TENON_DECLINED;
  }
  return screened[slot].kernel(context, launch, arguments);
}

constexpr auto kScreens = []<size_t... slot>(std::index_sequence<slot...>) {
  return std::array{&Screen<slot>...};
}(std::make_index_sequence<kSlots>());

}  // namespace

void DeclineAdditions(TenonKernels& kernels, int minor) {
  for (const Addition& addition : Additions()) {
    if (addition.minor <= minor || addition.used_by == nullptr) continue;
    const size_t slot = addition.kernel / sizeof(AnyKernel);
    char* entry = reinterpret_cast<char*>(&kernels) + addition.kernel;
    auto& [kernel, unknown] = screened[slot];
    if (unknown.empty()) std::memcpy(static_cast<void*>(&kernel), entry, sizeof(kernel));
    if (kernel == nullptr) continue;
    unknown.push_back(&addition);
    std::memcpy(entry, static_cast<const void*>(&kScreens[slot]), sizeof(kernel));
  }
}

bool MinorHasDtype(int minor, TenonDtype dtype) {
  return std::ranges::none_of(Additions(), [&](const Addition& addition) {
    return addition.minor > minor && addition.dtype == dtype;
  });
}

}  // namespace tenon
