#ifndef TENON_DRIVERS_HOST_RUNTIME_PARALLEL_H_
#define TENON_DRIVERS_HOST_RUNTIME_PARALLEL_H_

#include <cstdint>

#include "tenon/driver.h"

namespace tenon::host {

// Runs body(begin, end) over [0, count) on the core's pool. `body` must not throw.
template <typename Body>
void ParallelFor(const TenonCore* core, int64_t count, int64_t grain, Body body) {
  if (count <= grain) return body(0, count);
  const auto run = [](void* argument, int64_t begin, int64_t end) {
    (*static_cast<Body*>(argument))(begin, end);
  };
  core->parallel_for(count, grain, run, &body);
}

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_RUNTIME_PARALLEL_H_
