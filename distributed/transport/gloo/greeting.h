// The first message of a collective, from every rank to every other. It describes the call, and
// carries the data too if that is small. It lands in a buffer whose size depends only on the group,
// so ranks that disagree can still read each other's, and all of them reach the same verdict.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_GREETING_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_GREETING_H_

#include <span>
#include <string>
#include <vector>

#include "distributed/transport/gloo/region.h"
#include "distributed/transport/gloo/wire.h"

namespace tenon {

// What a rank is about to do.
struct Intent {
  std::string call;  // As Call::Describe gives it.
  size_t item_size = 1;
  // Of a collective with two phases: the size of its tensor, and whether this rank takes the
  // result.
  size_t whole_bytes = 0;
  bool wants_result = true;
  double factor = 1;
};

// Ctrl-C ends the wait. So does the loss of any peer that a transfer has yet to begin with.
void AwaitAll(Wire& wire, std::span<Transfer> transfers);

class Greeting {
 public:
  struct alignas(16) Header {
    char call[216];
    uint64_t whole_bytes;
    uint64_t sent_bytes;  // To the reader, in the first phase.
    // A digest of the sizes that the rank sends, less one of those that it expects. The sum over
    // all ranks is zero if they agree, so each learns of a wrong split between any two others.
    uint64_t balance;
    double factor;
    bool wants_result;
  };

  // The most data that a greeting carries.
  static size_t Capacity(int world) {
    return std::clamp<size_t>((1 << 20) / world, 1 << 10, 64 << 10) / 16 * 16;
  }
  static size_t BufferBytes(int world) { return world * (sizeof(Header) + Capacity(world)); }

  // Starts the transfers. By rank, `sent` and `expected` are all of the collective's first phase.
  Greeting(Wire& wire, BufferPool& pool, const Intent& intent, std::span<const Region> sent,
           std::span<const Region> expected);

  bool Carries(size_t bytes) const { return bytes <= Capacity(wire_.world()); }
  // Waits for every rank's greeting, once. If the ranks disagree, it fails the wire and throws.
  void Finish();
  // These are valid after Finish. A rank has its own header too.
  const Header& header(int rank) const { return *reinterpret_cast<Header*>(Slot(inbox_, rank)); }
  const char* data(int rank) const { return Slot(inbox_, rank) + sizeof(Header); }

 private:
  char* Slot(const Buffer& buffer, int rank) const {
    return buffer.get() + rank * (sizeof(Header) + Capacity(wire_.world()));
  }
  void Start(Header own, std::span<const Region> sent);
  std::string FindMismatch();
  std::string NameWrongSplit();

  Wire& wire_;
  const Buffer inbox_, outbox_;
  const std::span<const Region> expected_;
  const size_t item_size_;
  std::vector<Transfer> transfers_;
  bool finished_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_GREETING_H_
