// Joins the portable kernels to a driver that has the compile extension.
#ifndef TENON_OPS_PORTABLE_ROUTE_H_
#define TENON_OPS_PORTABLE_ROUTE_H_

#include <tenon/driver.h>

#include "ops/stats.h"
#include "portable/runtime/library.h"

namespace tenon {

// Call it after the driver has been loaded. It does not start it.
bool HasCompiler();
// Null without a compiler.
const TenonKernels* PortableKernels();

// Says by which route the calling thread's kernels have run since it was made.
class PortableWatch {
 public:
  Route route() const {
    return portable::ThreadLaunches() > before_ ? Route::kPortable : Route::kDriver;
  }

 private:
  const int64_t before_ = portable::ThreadLaunches();
};

}  // namespace tenon

#endif  // TENON_OPS_PORTABLE_ROUTE_H_
