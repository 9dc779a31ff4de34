// oneDNN's matmul primitive, with a bounded cache, since choosing one costs more than a small
// product does.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATMUL_PRIMITIVES_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATMUL_PRIMITIVES_H_

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "drivers/host/kernels/support/matrices.h"
#include "tenon/driver.h"

namespace tenon::host {

class MatmulPrimitives {
 public:
  class Primitive;

  MatmulPrimitives();

  // Null where oneDNN has only its slow reference code. `out` must be contiguous, and each input
  // contiguous or the transpose of that. Only the layouts are read.
  std::shared_ptr<const Primitive> Find(const Gemm& gemm, int32_t threads);

  static uint64_t ScratchBytes(const Primitive& primitive);
  static void Run(const Primitive& primitive, const Gemm& gemm, void* scratch);

 private:
  using Key = std::array<int64_t, 13>;
  using Entries = std::list<std::pair<Key, std::shared_ptr<const Primitive>>>;

  std::mutex mutex_;
  Entries entries_;  // The most recently used is first.
  std::map<Key, Entries::iterator> index_;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_MATMUL_PRIMITIVES_H_
