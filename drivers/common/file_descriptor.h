#ifndef TENON_DRIVERS_COMMON_FILE_DESCRIPTOR_H_
#define TENON_DRIVERS_COMMON_FILE_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace tenon::drivers {

// Closes its descriptor, unless that is negative.
class FileDescriptor {
 public:
  explicit FileDescriptor(int number = -1) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_FILE_DESCRIPTOR_H_
