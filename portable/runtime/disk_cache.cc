#include "portable/runtime/disk_cache.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>
#include <system_error>
#include <tuple>
#include <vector>

namespace tenon::portable {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExtension = ".kernel";
constexpr size_t kDigestLength = 20;

std::string Digest(std::string_view bytes) {
  const std::string digits = std::to_string(uint64_t{std::hash<std::string_view>()(bytes)});
  return std::string(kDigestLength - digits.size(), '0') + digits;
}

fs::path PathOf(const fs::path& folder, std::string_view key) {
  return folder / Digest(key).append(kExtension);
}

}  // namespace

std::optional<std::string> ReadCached(const fs::path& folder, std::string_view key) {
  const fs::path path = PathOf(folder, key);
  std::ostringstream read;
  read << std::ifstream(path, std::ios::binary).rdbuf();
  const std::string_view file = read.view(),
                         rest = file.substr(std::min(kDigestLength, file.size()));
  if (!file.starts_with(Digest(rest)) || !rest.starts_with(std::string(key) + '\0')) return {};
  std::error_code read_only;
  fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
  return std::string(rest.substr(key.size() + 1));
}

void WriteCached(const fs::path& folder, std::string_view key, std::string_view binary) {
  fs::create_directories(folder);
  const std::string rest = std::string(key).append(1, '\0').append(binary);
  // Ranks on several machines may share the folder, and a process id.
  std::random_device random;
  const fs::path partial =
      PathOf(folder, std::to_string(random()) + " " + std::to_string(random()));
  std::ofstream file(partial, std::ios::binary);
  file << Digest(rest) << rest;
  file.close();
  std::error_code error(file ? 0 : errno, std::generic_category()), ignored;
  if (file) fs::rename(partial, PathOf(folder, key), error);
  if (file && !error) return;
  fs::remove(partial, ignored);
  throw std::system_error(error);
}

void TrimCache(const fs::path& folder, uint64_t bytes) {
  std::vector<std::tuple<fs::file_time_type, uint64_t, fs::path>> entries;
  std::error_code gone;  // Another process may be trimming too.
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const uint64_t size = entry.file_size(gone);
    if (gone || entry.path().extension() != kExtension) continue;
    entries.emplace_back(entry.last_write_time(gone), size, entry.path());
  }
  std::ranges::sort(entries, std::greater());
  for (uint64_t total = 0; const auto& [time, size, path] : entries) {
    total += size;
    if (total > bytes) fs::remove(path, gone);
  }
}

}  // namespace tenon::portable
