// Unix sockets between every two ranks of a group. Their addresses are abstract, so even a killed
// process leaves nothing behind. Any failure closes all of a rank's sockets, which wakes its own
// waits and tells its peers.
#ifndef TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_
#define TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_

#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "drivers/sim/runtime/error.h"
#include "tenon/driver.h"

namespace tenon::sim {

class Socket {
 public:
  explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// Separate sockets, so that neither kind of work holds up the other.
enum Channel { kCollectiveChannel, kExchangeChannel, kChannelCount };

struct Message {
  int peer;
  bool is_send;
  std::byte* data;
  uint64_t bytes;
  uint64_t turn = 0;
};

class Mesh {
 public:
  // Meets the other ranks through the store. Throws TENON_DECLINED if any cannot reach another.
  Mesh(const TenonCore& core, const TenonGroup& group);

  // Fixes the messages' order among those of the same channel, peer and direction.
  void TakeTurns(Channel channel, std::vector<Message>& messages);
  // Moves all the messages together, each when its turn comes.
  void Move(Channel channel, const std::vector<Message>& messages);

  // Keeps the first failure only.
  void Break(const Error& error);
  void ThrowIfBroken();

 private:
  struct Link {
    Socket socket;
    std::atomic<uint64_t> turns_taken[2], turns_done[2];  // By is_send.
  };
  struct Progress;

  Link& link(Channel channel, int peer) { return links_[peer * kChannelCount + channel]; }
  std::string Dial(const std::vector<std::string>& addresses, int rank);
  void Answer(const Socket& listener, int rank, int world);
  bool Advance(int socket, const Message& message, Progress& progress);

  const int64_t timeout_ns_;
  std::vector<Link> links_;
  std::mutex mutex_;
  std::optional<Error> failure_;
};

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_
