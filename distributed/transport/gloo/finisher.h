// Waits for many transfers on one thread, which exists only while there are any.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_FINISHER_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_FINISHER_H_

#include <deque>
#include <functional>
#include <memory>
#include <mutex>

#include "distributed/transport/gloo/wire.h"

namespace tenon {

// It is for transfers that both sides are ready for, which end soon and roughly in order. One that
// outlasts a tick gives way to all others, so a frozen peer holds them up for only that long.
class Finisher : public std::enable_shared_from_this<Finisher> {
 public:
  // Runs with no lock held. `lost` is null on success. After the wire has failed, it is dropped
  // instead. Either way its transfer is dropped first, so it may own the transfer's memory.
  using Then = std::function<void(const PeerLost* lost)>;

  explicit Finisher(std::shared_ptr<Wire> wire) : wire_(std::move(wire)) {}

  void Add(Transfer transfer, Then then);

 private:
  struct Entry {
    Then then;
    Transfer transfer;
  };

  void Run();
  bool FinishOne();

  const std::shared_ptr<Wire> wire_;
  std::mutex mutex_;
  std::deque<Entry> fresh_, slow_;
  std::atomic<bool> has_fresh_ = false;
  bool running_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_FINISHER_H_
