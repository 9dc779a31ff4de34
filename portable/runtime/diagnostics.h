// For a source whose faults are the caller's to report. programs.cc defines it.
#ifndef TENON_PORTABLE_RUNTIME_DIAGNOSTICS_H_
#define TENON_PORTABLE_RUNTIME_DIAGNOSTICS_H_

#include <tenon/driver.h>

#include <optional>
#include <string>

namespace tenon::portable {

// Builds `text` as ProgramFor does, but with no warning. Gives the driver's log if that fails.
std::optional<std::string> ErrorsOf(const TenonLaunch& launch, const std::string& text);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_DIAGNOSTICS_H_
