// Gloo's sends and receives of raw bytes, with waits that can be ended.
//
// These facts about Gloo shape everything in this folder:
// - A message that is longer than its receive aborts the process. A shorter one arrives in silence.
// - A thread can wait for one transfer only, and cannot ask whether one is complete. `abort` ends
//   a wait and leaves the transfer running, so it serves to wake the thread.
// - A closed connection fails the transfers that have not begun, and leaves the others hanging.
// - Once a transfer has been dropped, Gloo never touches its memory again.
// - The sockets close when the backend and all its transfers have been dropped.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_WIRE_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_WIRE_H_

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace c10d {
class Backend;
class Work;
}  // namespace c10d

namespace tenon {

// Gloo's tags. Transfers between two ranks on one lane match in order. With several network
// interfaces the tag chooses among them, so pieces take turns on kPieceLanes lanes.
enum Lane : int { kWatchLane, kFrameLane, kMessageLane, kGreetingLane, kFirstPieceLane };
inline constexpr int kPieceLanes = 8;

// Whether this fails the link depends on what the peer was needed for.
struct PeerLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Transfer {
  struct Drop {
    void operator()(c10d::Work* work) const;
  };

  std::unique_ptr<c10d::Work, Drop> work;  // Null once it is complete.
  int peer = 0;                            // A receive from any source learns it then.
  int doubts = 0;                          // Ticks that it has outlasted its connection.
};

// Any thread may call it.
class Wire : public std::enable_shared_from_this<Wire> {
 public:
  // While one exists, a tick wakes every Await after each kWaitSlice. An idle wire has no ticks.
  class Ticks {
   public:
    explicit Ticks(Wire& wire);
    Ticks(const Ticks&) = delete;
    Ticks& operator=(const Ticks&) = delete;
    ~Ticks() { --wire_->tick_users_; }

   private:
    const std::shared_ptr<Wire> wire_;
  };

  explicit Wire(std::shared_ptr<c10d::Backend> gloo);

  int rank() const { return rank_; }
  int world() const { return world_; }

  // These do not wait for the peer. They, Await and Check throw PeerLost.
  Transfer Send(int peer, int lane, const void* data, size_t bytes);
  Transfer Receive(int peer, int lane, void* data, size_t capacity);
  // True once the transfer is complete. False after a tick or the wire's failure, or once
  // `give_way` is set. Raise sets it.
  bool Await(Transfer& transfer, const std::atomic<bool>* give_way = nullptr);
  void Raise(std::atomic<bool>& give_way);
  // Throws if the transfer will never begin. Does not block.
  static void Check(Transfer& transfer);
  // Says so, if the connection has closed. Does not block.
  std::optional<std::string> Loss(int peer);

  // Ends all waits. The sockets stay open, so that the watchdog can tell the other ranks why first.
  void Fail(const std::string& reason);
  // The same, for a reason that names both sides of a disagreement between ranks.
  void FailWithMismatch(const std::string& reason);
  bool failed() const { return failed_; }
  bool mismatched() const { return mismatched_; }
  std::optional<std::string> Failure() const;
  void ThrowIfFailed() const;
  void AwaitFailure();
  // Fails the wire, and closes its sockets in the background.
  void Close(const std::string& reason);

  // As Spawn, for a task that AwaitThreads waits for.
  void StartThread(std::function<void()> task);
  bool OnOwnThread() const;
  void AwaitThreads(std::chrono::milliseconds limit);

 private:
  std::shared_ptr<c10d::Backend> Backend() const;
  void Tick();
  void FailLocked(const std::string& reason);

  const int rank_, world_;
  std::atomic<bool> failed_ = false, mismatched_ = false;
  std::atomic<int> tick_users_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::shared_ptr<c10d::Backend> gloo_;
  // By peer, a receive that nothing matches, and that so fails when the connection closes.
  std::vector<Transfer> watches_;
  std::vector<std::pair<c10d::Work*, const std::atomic<bool>*>> awaited_;
  std::string failure_;
  int threads_ = 0;
  bool ticking_ = false;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_WIRE_H_
