// The results as JUnit XML, which CI services display.
#ifndef TENON_SDK_CONFORMANCE_JUNIT_H_
#define TENON_SDK_CONFORMANCE_JUNIT_H_

#include <ostream>
#include <string>
#include <vector>

#include "sdk/conformance/check.h"

namespace tenon::conformance {

void WriteJunit(std::ostream& xml, const std::string& driver, const std::vector<Outcome>& outcomes);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_JUNIT_H_
