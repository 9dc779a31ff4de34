// Copies of a call's arguments, which are overwritten after it. So a driver that keeps one fails.
#ifndef TENON_SDK_CONFORMANCE_LOAN_H_
#define TENON_SDK_CONFORMANCE_LOAN_H_

#include <cstring>
#include <vector>

#include "tenon/driver.h"

namespace tenon::conformance {

class Loan {
 public:
  Loan() = default;
  Loan(const Loan&) = delete;
  ~Loan() {
    for (std::vector<char>& copy : copies_) explicit_bzero(copy.data(), copy.size());
  }

  template <typename T>
  const T* List(const T* first, size_t count) {
    const auto* bytes = reinterpret_cast<const char*>(first);
    const auto* end = reinterpret_cast<const char*>(first + count);
    return count == 0 ? first : reinterpret_cast<const T*>(copies_.emplace_back(bytes, end).data());
  }
  template <typename T>
  const T* Of(const T& value) {
    return List(&value, 1);
  }
  const char* Text(const char* text) { return List(text, std::strlen(text) + 1); }
  const TenonLaunch* Launch(TenonLaunch launch) {
    launch.label = Text(launch.label);
    return Of(launch);
  }

 private:
  std::vector<std::vector<char>> copies_;
};

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_LOAN_H_
