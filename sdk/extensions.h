// Finds an extension in a driver's list.
#ifndef TENON_SDK_EXTENSIONS_H_
#define TENON_SDK_EXTENSIONS_H_

#include <tenon/driver.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <optional>

namespace tenon {

// Null for a driver that is too old to have one.
inline const TenonExtension* const* ExtensionsOf(const TenonDriver& driver) {
  const bool has_list =
      driver.abi_minor >= 1 && driver.size >= offsetof(TenonDriver, extensions) + sizeof(void*);
  return has_list ? driver.extensions : nullptr;
}

// A full-size copy of the table, in which what the driver lacks is null.
template <typename Table>
std::optional<Table> FindExtension(const TenonExtension* const* list, const char* name) {
  for (; list != nullptr && *list != nullptr; ++list) {
    const TenonExtension& listed = **list;
    if (listed.name == nullptr || std::strcmp(listed.name, name) != 0 || listed.version < 1)
      continue;
    Table table{};
    std::memcpy(&table, *list, std::min(listed.size, sizeof(Table)));
    return table;
  }
  return std::nullopt;
}

}  // namespace tenon

#endif  // TENON_SDK_EXTENSIONS_H_
