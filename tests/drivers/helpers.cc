#include "tests/drivers/helpers.h"

#include <algorithm>
#include <stdexcept>

namespace tenon::testing {

const TenonDriver& LoadDriver() {
  const char* path = std::getenv("TENON_TEST_DRIVER");
  if (path == nullptr) throw std::runtime_error("TENON_TEST_DRIVER must name a driver's library");
  return conformance::OpenDriver(path);
}

::testing::AssertionResult Ok(TenonStatus status) {
  if (status == TENON_OK) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << status << ": " << LastError();
}

::testing::AssertionResult Fails(TenonStatus status, TenonStatus expected,
                                 const std::vector<std::string>& parts) {
  const auto named = [](const auto& part) { return LastError().find(part) != std::string::npos; };
  if (status == expected && std::ranges::all_of(parts, named)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << status << ": " << LastError();
}

ScopedSetting::ScopedSetting(const char* name, const char* value) : name_(name) {
  if (const char* previous = std::getenv(name)) previous_ = previous;
  value != nullptr ? setenv(name, value, 1) : unsetenv(name);
}

ScopedSetting::~ScopedSetting() {
  previous_ ? setenv(name_, previous_->c_str(), 1) : unsetenv(name_);
}

}  // namespace tenon::testing
