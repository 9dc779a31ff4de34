// The driver's state, which its three tables share.
#ifndef TENON_DRIVERS_HOST_RUNTIME_CONTEXT_H_
#define TENON_DRIVERS_HOST_RUNTIME_CONTEXT_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <set>

#include "drivers/common/error.h"
#include "drivers/host/runtime/memory.h"
#include "tenon/driver.h"

namespace tenon::host {

using drivers::Guard;

class MatmulPrimitives;

}  // namespace tenon::host

struct TenonContext {
  void CheckDevice(int32_t device) const;

  const TenonCore* core;
  int32_t device_count;
  bool single_copy, winograd;
  tenon::host::Heap heap;
  std::shared_ptr<tenon::host::MatmulPrimitives> primitives;
  std::mutex mutex;
  std::set<TenonCommunicator*> communicators;
};

#endif  // TENON_DRIVERS_HOST_RUNTIME_CONTEXT_H_
