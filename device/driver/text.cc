#include "device/driver/text.h"

#include <iconv.h>

namespace tenon {

std::string ValidUtf8(std::string bytes) {
  std::string text(bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size(), room = text.size();
  iconv_t converter = iconv_open("UTF-8//IGNORE", "UTF-8");
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return text;
}

}  // namespace tenon
