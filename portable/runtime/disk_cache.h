// Compiled kernels on disk, one file each.
//
// A file holds its whole key and a checksum, so neither a clash of names nor damage can give a
// wrong binary: either is a miss. It is written under another name and then renamed, so ranks need
// no lock, and one that is killed leaves nothing that another could read or wait for.
#ifndef TENON_PORTABLE_RUNTIME_DISK_CACHE_H_
#define TENON_PORTABLE_RUNTIME_DISK_CACHE_H_

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tenon::portable {

std::optional<std::string> ReadCached(const std::filesystem::path& folder, std::string_view key);
// Throws std::system_error.
void WriteCached(const std::filesystem::path& folder, std::string_view key,
                 std::string_view binary);
// Deletes the entries that were used longest ago, until the rest fit in `bytes`.
void TrimCache(const std::filesystem::path& folder, uint64_t bytes);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_DISK_CACHE_H_
