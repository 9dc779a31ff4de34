#ifndef TENON_DEVICE_DRIVER_TEXT_H_
#define TENON_DEVICE_DRIVER_TEXT_H_

#include <string>

namespace tenon {

// Drops the bytes that are not UTF-8. Python cannot take a name or message that has any.
std::string ValidUtf8(std::string bytes);

}  // namespace tenon

#endif  // TENON_DEVICE_DRIVER_TEXT_H_
