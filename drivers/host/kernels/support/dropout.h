// Says which of attention's weights are kept.
#ifndef TENON_DRIVERS_HOST_KERNELS_SUPPORT_DROPOUT_H_
#define TENON_DRIVERS_HOST_KERNELS_SUPPORT_DROPOUT_H_

#include <cstdint>

#include "drivers/common/tensor.h"
#include "tenon/driver.h"

namespace tenon::host {

class Dropout {
 public:
  // Reads the seed and the offset, so the stream must be idle.
  explicit Dropout(const TenonAttention& call);

  explicit operator bool() const { return factor_ != 0; }
  float factor() const { return factor_; }
  // 1 or 0 for `count` weights of one query, from `key` on. They may be put in `room`.
  const uint8_t* Kept(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t count,
                      uint8_t* room) const;

 private:
  void Draw(uint64_t position, int64_t count, uint8_t* out) const;

  float factor_ = 0;
  drivers::Tensor kept_;
  drivers::Dims positions_;  // The strides of [B,H,L,S].
  uint64_t seed_ = 0, offset_ = 0, threshold_ = 0;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_KERNELS_SUPPORT_DROPOUT_H_
