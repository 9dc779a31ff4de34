// Contiguous bytes on the host or on a device, and the buffers through which they travel.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_REGION_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_REGION_H_

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "device/memory/transfer.h"

namespace tenon {

// No transfer of a collective is longer. It is a multiple of every dtype's size.
inline constexpr size_t kPieceBytes = 512 << 10;

struct Region {
  static Region OnHost(const void* data, size_t bytes) {
    return {{c10::kCPU, const_cast<void*>(data)}, bytes};
  }

  bool on_host() const { return place.device.is_cpu(); }
  char* data() const { return static_cast<char*>(place.address); }
  bool SameAs(const Region& other) const { return data() == other.data() && bytes == other.bytes; }

  size_t pieces() const { return (bytes + kPieceBytes - 1) / kPieceBytes; }
  // Empty past the end.
  Region Piece(size_t index) const {
    const size_t start = std::min(bytes, index * kPieceBytes);
    return {place + start, std::min(bytes - start, kPieceBytes)};
  }

  // Between two places on a device, the copy is left on the current stream.
  void CopyFrom(const Region& from) const {
    if (bytes == 0 || data() == from.data()) return;
    if (on_host() && from.on_host()) {
      std::memcpy(data(), from.data(), bytes);
    } else if (on_host() || from.on_host()) {
      const Stream stream = Stream::Current((on_host() ? from.place : place).device.index());
      CopyAndWait(stream, [&] { CopyBytes(place, from.place, bytes, stream); });
    } else {
      CopyBetweenDevices(place, from.place, bytes);
    }
  }

  Place place = {c10::kCPU, nullptr};
  size_t bytes = 0;
};

using Buffer = std::shared_ptr<char[]>;

// Keeps its buffers from call to call, since fresh pages cost more than the copy into them. For
// one thread at a time.
class BufferPool {
 public:
  explicit BufferPool(size_t bytes) : bytes_(bytes) {}

  Buffer Take() {
    const auto free = std::ranges::find(buffers_, 1, &Buffer::use_count);
    return free != buffers_.end() ? *free : buffers_.emplace_back(new char[bytes_]);
  }

 private:
  const size_t bytes_;
  std::vector<Buffer> buffers_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_REGION_H_
