#ifndef TENON_DRIVERS_HOST_COLLECTIVES_RING_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_RING_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace tenon::host {

// A stream of bytes from one rank to another, in zeroed shared memory.
class Ring {
 public:
  static constexpr uint64_t kCapacity = 256 << 10;

  // Apart from the bytes, so that looking at an unused ring does not give it a page of its own.
  struct Cursors {
    alignas(64) std::atomic<uint64_t> written;
    alignas(64) std::atomic<uint64_t> read;
  };

  Ring(Cursors& cursors, char* bytes) : cursors_(cursors), bytes_(bytes) {}

  uint64_t filled() const { return cursors_.written - cursors_.read; }
  uint64_t room() const { return kCapacity - filled(); }

  // `count` is from 1 to room().
  void Write(const void* from, uint64_t count) {
    const uint64_t at = cursors_.written % kCapacity, first = std::min(count, kCapacity - at);
    std::memcpy(bytes_ + at, from, first);
    std::memcpy(bytes_, static_cast<const char*>(from) + first, count - first);
    cursors_.written += count;
  }

  // `count` is from 1 to filled().
  void Read(void* to, uint64_t count) {
    const uint64_t at = cursors_.read % kCapacity, first = std::min(count, kCapacity - at);
    std::memcpy(to, bytes_ + at, first);
    std::memcpy(static_cast<char*>(to) + first, bytes_, count - first);
    cursors_.read += count;
  }

 private:
  Cursors& cursors_;
  char* bytes_;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_RING_H_
