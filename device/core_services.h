// The functions of TenonCore, which the driver calls: errors, logs, scratch memory, threads and the
// key-value store.
#ifndef TENON_DEVICE_CORE_SERVICES_H_
#define TENON_DEVICE_CORE_SERVICES_H_

#include <c10/core/Allocator.h>
#include <c10/util/SmallVector.h>

#include <string>

#include "device/stream/stream.h"

// Whoever creates a communicator implements this. Its functions throw on failure.
struct TenonStore {
  virtual ~TenonStore() = default;
  virtual void Set(const std::string& key, const std::string& value) = 0;
  virtual std::string Get(const std::string& key) = 0;
};

namespace tenon {

const TenonCore* CoreServices();
// Sets what answers TenonCore.portable_kernels, which lie in a layer above this one.
void LendKernels(const TenonKernels* (*find)());

// Surrounds a kernel or collective call on `stream`, and owns the scratch memory that it asks for.
class ScratchScope {
 public:
  explicit ScratchScope(Stream stream);
  ScratchScope(const ScratchScope&) = delete;
  ScratchScope& operator=(const ScratchScope&) = delete;
  ~ScratchScope();

  TenonBuffer Take(size_t bytes);

 private:
  Stream stream_;
  ScratchScope* outer_;
  c10::SmallVector<c10::DataPtr, 4> blocks_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_CORE_SERVICES_H_
