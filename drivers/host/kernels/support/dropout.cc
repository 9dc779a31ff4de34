#include "drivers/host/kernels/support/dropout.h"

#include <cmath>
#include <cstring>

#include "drivers/common/philox.h"

namespace tenon::host {

Dropout::Dropout(const TenonAttention& call) {
  if (call.dropout == nullptr) return;
  factor_ = static_cast<float>(1 / call.dropout->keep);
  kept_ = call.dropout->kept;
  if (kept_) return;
  const int64_t* shape = call.query->shape;
  positions_ = drivers::DenseStrides({shape[0], shape[1], shape[2], call.key->shape[2]});
  std::memcpy(&seed_, call.dropout->seed->data->address, sizeof(seed_));
  std::memcpy(&offset_, call.dropout->offset->data->address, sizeof(offset_));
  threshold_ = static_cast<uint64_t>(std::ceil(call.dropout->keep * 0x1p32));
}

const uint8_t* Dropout::Kept(int64_t batch, int64_t head, int64_t query, int64_t key, int64_t count,
                             uint8_t* room) const {
  const drivers::Dims& strides = kept_ ? kept_.strides : positions_;
  const int64_t at = batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
  if (!kept_) {
    Draw(offset_ + at, count, room);
    return room;
  }
  const auto* first = reinterpret_cast<const uint8_t*>(kept_.data) + at;
  if (strides[3] == 1) return first;
  for (int64_t i = 0; i < count; ++i) room[i] = first[i * strides[3]];
  return room;
}

void Dropout::Draw(uint64_t position, int64_t count, uint8_t* out) const {
  for (int64_t i = 0; i < count;) {
    const auto words = drivers::RandomWords(seed_, position + i, 0);
    for (uint64_t word = (position + i) % 4; word < 4 && i < count; ++word) {
      out[i++] = words[word] < threshold_;
    }
  }
}

}  // namespace tenon::host
