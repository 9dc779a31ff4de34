// Each device's programs: compiled or read from disk at first need, and then kept.
#ifndef TENON_PORTABLE_RUNTIME_PROGRAMS_H_
#define TENON_PORTABLE_RUNTIME_PROGRAMS_H_

#include <tenon/ext/compile.h>

#include <string>

namespace tenon::portable {

// Null, after one warning, if the driver gives none that the kernels can use.
const TenonTarget* TargetOf(int32_t device);

// `text` is a program with no prelude, in which a line `#include "NAME"` stands for that file of
// portable/source. Null, after one warning with the compiler's log, if it does not compile.
TenonProgram* ProgramFor(const TenonLaunch& launch, const std::string& text);

void CountLaunch();

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_PROGRAMS_H_
