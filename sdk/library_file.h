// Opening a driver's library, for the core and the conformance tool. It is no part of the kit that
// vendors get.
#ifndef TENON_SDK_LIBRARY_FILE_H_
#define TENON_SDK_LIBRARY_FILE_H_

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

namespace tenon {

// The function that gives the library's tables, or null. dlsym also searches the libraries that it
// links to, and the newest tables of a driver that it wraps would bypass it.
inline void* FindEntryPoint(void* library) {
  void* entry = dlsym(library, "tenon_driver");
  void* latest = dlsym(library, "tenon_driver_latest");
  Dl_info of_entry{}, of_latest{};
  const bool together = dladdr(entry, &of_entry) != 0 && dladdr(latest, &of_latest) != 0 &&
                        of_entry.dli_fbase == of_latest.dli_fbase;
  return together ? latest : entry;
}

// Says so if the file is shorter than its ELF headers describe, since dlopen would die of SIGBUS.
// Every other fault is dlopen's to report, and gives an empty string.
inline std::string WhyTruncated(const std::string& path) {
  std::error_code error;
  const uint64_t size = std::filesystem::file_size(path, error);
  std::ifstream file(path, std::ios::binary);
  if (error || !file) return "";
  Elf64_Ehdr header{};
  file.read(reinterpret_cast<char*>(&header), sizeof(header));
  constexpr char kStart[] = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64};
  if (std::memcmp(header.e_ident, kStart, std::min<uint64_t>(size, sizeof(kStart))) != 0) return "";

  uint64_t needed =
      std::max<uint64_t>({sizeof(header), header.e_phoff + header.e_phnum * sizeof(Elf64_Phdr),
                          header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)});
  // A stripped library may have no table of sections at its end.
  file.seekg(static_cast<std::streamoff>(header.e_phoff));
  Elf64_Phdr segment{};
  for (int left = header.e_phnum;
       left > 0 && file.read(reinterpret_cast<char*>(&segment), sizeof(segment)); --left) {
    needed = std::max(needed, segment.p_offset + segment.p_filesz);
  }
  if (needed <= size) return "";
  return "the file is truncated: it has " + std::to_string(size) + " bytes, and needs at least " +
         std::to_string(needed) + ". Copy or install it again";
}

}  // namespace tenon

#endif  // TENON_SDK_LIBRARY_FILE_H_
