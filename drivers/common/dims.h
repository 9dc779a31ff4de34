#ifndef TENON_DRIVERS_COMMON_DIMS_H_
#define TENON_DRIVERS_COMMON_DIMS_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "drivers/common/error.h"
#include "tenon/driver.h"

namespace tenon::drivers {

// A number for each dimension of a tensor, such as its sizes or its strides. It is a vector that
// never allocates, because every kernel call makes several.
class Dims {
 public:
  // One more than a tensor has, for a kernel that takes an element's bytes as a dimension.
  static constexpr size_t kCapacity = TENON_MAX_RANK + 1;

  Dims() = default;
  explicit Dims(size_t size, int64_t value = 0) { resize(size, value); }
  Dims(const int64_t* first, const int64_t* last) : size_(Checked(last - first)) {
    std::copy(first, last, values_.begin());
  }
  Dims(std::initializer_list<int64_t> values) : Dims(values.begin(), values.end()) {}

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const int64_t* data() const { return values_.data(); }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return begin() + size_; }
  int64_t& operator[](size_t dim) { return values_[dim]; }
  int64_t operator[](size_t dim) const { return values_[dim]; }
  int64_t back() const { return values_[size_ - 1]; }
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

  void resize(size_t size, int64_t value = 0) {
    if (Checked(size) > size_) std::fill(end(), begin() + size, value);
    size_ = size;
  }
  void push_back(int64_t value) { resize(size_ + 1, value); }
  void pop_back() { --size_; }

 private:
  static size_t Checked(size_t size) {
    if (size > kCapacity) [[unlikely]] {
      throw Error(TENON_INVALID, "a shape has ", size, " dimensions, and may have ", kCapacity);
    }
    return size;
  }

  size_t size_ = 0;
  std::array<int64_t, kCapacity> values_{};
};

}  // namespace tenon::drivers

#endif  // TENON_DRIVERS_COMMON_DIMS_H_
