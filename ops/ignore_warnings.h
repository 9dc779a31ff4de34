// Drops the warnings that torch's C++ gives on this thread while the guard lives.
#ifndef TENON_OPS_IGNORE_WARNINGS_H_
#define TENON_OPS_IGNORE_WARNINGS_H_

#include <c10/util/Exception.h>

namespace tenon {

class IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}

  const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace tenon

#endif  // TENON_OPS_IGNORE_WARNINGS_H_
