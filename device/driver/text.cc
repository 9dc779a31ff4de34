#include "device/driver/text.h"

#include <bit>
#include <cstdint>

namespace tenon {
namespace {

// The length of the first character, or 0 if the bytes do not start with one.
size_t FirstLength(std::string_view bytes) {
  static constexpr uint32_t kLeastOfLength[] = {0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<uint8_t>(bytes[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > bytes.size()) return 0;
  uint32_t code = lead & (0x7f >> length);
  for (const char byte : bytes.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLeastOfLength[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

std::string Repaired(std::string_view bytes, std::string (*replace)(uint8_t)) {
  std::string text;
  while (!bytes.empty()) {
    const size_t length = FirstLength(bytes);
    text += length == 0 ? replace(bytes[0]) : std::string(bytes.substr(0, length));
    bytes.remove_prefix(length == 0 ? 1 : length);
  }
  return text;
}

}  // namespace

std::string ValidUtf8(std::string_view bytes) {
  return Repaired(bytes, [](uint8_t /*byte*/) { return std::string(); });
}

std::string EscapedUtf8(std::string_view bytes) {
  return Repaired(bytes, [](uint8_t byte) {
    static constexpr char kDigits[] = "0123456789abcdef";
    return std::string{'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
  });
}

}  // namespace tenon
