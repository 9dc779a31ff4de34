#include "ops/adapter.h"

#include <cstring>

#include "device/driver/loader.h"

namespace tenon {
namespace {

AdapterMap& Table() {
  static auto& table = *new AdapterMap;
  return table;
}

}  // namespace

bool DriverHas(KernelId kernel) {
  const Driver* driver = LoadedDriver();
  if (driver == nullptr) return false;
  void (*entry)() = nullptr;
  std::memcpy(static_cast<void*>(&entry),
              reinterpret_cast<const char*>(&driver->kernels) + kernel.offset, sizeof(entry));
  return entry != nullptr;
}

void AddAdapter(std::string op, KernelId needs, Adapter adapter) {
  const auto [entry, is_new] =
      Table().try_emplace(std::move(op), AdapterEntry{needs, std::move(adapter)});
  TORCH_INTERNAL_ASSERT(is_new, "aten::", entry->first, " has two adapters");
}

const AdapterMap& Adapters() { return Table(); }

}  // namespace tenon
