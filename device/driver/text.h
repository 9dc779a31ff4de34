#ifndef TENON_DEVICE_DRIVER_TEXT_H_
#define TENON_DEVICE_DRIVER_TEXT_H_

#include <string>
#include <string_view>

namespace tenon {

// Drops the bytes that are not UTF-8. Python cannot take a name or message that has any.
std::string ValidUtf8(std::string_view bytes);
// Shows them as \xa0 instead, for a message that may be about those very bytes.
std::string EscapedUtf8(std::string_view bytes);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_TEXT_H_
