#include "portable/runtime/library.h"

#include <cstdlib>
#include <utility>

namespace tenon::portable {
namespace {

const Host* the_host = nullptr;

std::filesystem::path Setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

void Start(Host host) { the_host = new Host(std::move(host)); }

const Host& TheHost() { return *the_host; }

std::filesystem::path DefaultCache() {
  if (const auto own = Setting("TENON_CACHE_DIR"); !own.empty()) return own / "kernels";
  if (const auto all = Setting("XDG_CACHE_HOME"); !all.empty()) return all / "tenon/kernels";
  if (const auto home = Setting("HOME"); !home.empty()) return home / ".cache/tenon/kernels";
  return {};
}

}  // namespace tenon::portable
