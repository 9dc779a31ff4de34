// For tests of what one driver promises beyond the ABI. They use the conformance tool's fake core.
#ifndef TENON_TESTS_DRIVERS_HELPERS_H_
#define TENON_TESTS_DRIVERS_HELPERS_H_

#include <optional>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "sdk/conformance/fake_core.h"
#include "sdk/conformance/numbers.h"

namespace tenon::testing {

using conformance::Decode, conformance::Encode, conformance::FakeCore, conformance::HostBuffer,
    conformance::interrupt_requested, conformance::LastError, conformance::Offset;

// The tables of the library that TENON_TEST_DRIVER names.
const TenonDriver& LoadDriver();

::testing::AssertionResult Ok(TenonStatus status);
// Whether `status` is `expected`, with a message that holds each of `parts`.
::testing::AssertionResult Fails(TenonStatus status, TenonStatus expected,
                                 const std::vector<std::string>& parts);

// Sets an environment variable, or with null unsets it, until the end of the scope.
class ScopedSetting {
 public:
  ScopedSetting(const char* name, const char* value);
  ~ScopedSetting();

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

struct Driver : conformance::Driver {
  Driver() : conformance::Driver(LoadDriver()) {}
};

}  // namespace tenon::testing

#endif  // TENON_TESTS_DRIVERS_HELPERS_H_
