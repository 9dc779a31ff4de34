// Unix sockets between every two ranks of a group. Their addresses are abstract, so even a killed
// process leaves nothing behind. Any failure closes all of a rank's sockets, which wakes its own
// waits and tells its peers.
#ifndef TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_
#define TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_

#include <atomic>
#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "drivers/common/file_descriptor.h"
#include "drivers/sim/runtime/error.h"
#include "tenon/driver.h"

namespace tenon::sim {

using Socket = drivers::FileDescriptor;

// Separate sockets, so that neither kind of work holds up the other. On the last, a rank that fails
// says why, or a late rank would blame it for the death of a third.
enum Channel { kCollectiveChannel, kExchangeChannel, kCauseChannel, kChannelCount };

struct Message {
  int peer;
  bool is_send;
  std::byte* data;
  uint64_t bytes;
  uint64_t sequence = 0;
};

class SocketTransport {
 public:
  // Meets the other ranks through the store. Throws TENON_DECLINED if any cannot reach another.
  SocketTransport(const TenonCore& core, const TenonGroup& group);

  // Fixes the messages' order among those of the same channel, peer and direction.
  void AssignSequenceNumbers(Channel channel, std::vector<Message>& messages);
  // Moves all the messages together, each when its turn comes.
  void SendAndReceive(Channel channel, const std::vector<Message>& messages);

  // As in ext/routes.h. A route needs no socket of its own, but a sender's is not open until the
  // receiver has called the address in its token.
  void OpenRoute(bool is_send, int peer, char* token);
  bool RouteIsOpen(bool is_send, int peer);

  // Keeps the first failure only.
  void Fail(const Error& error);
  void ThrowIfFailed();

 private:
  struct Connection {
    Socket socket;
    std::atomic<uint64_t> issued[2], completed[2];  // By is_send.
  };
  struct Progress;

  Connection& connection(Channel channel, int peer) {
    return connections_[peer * kChannelCount + channel];
  }
  std::string Connect(const std::vector<std::string>& addresses, int rank);
  void Accept(const Socket& listener, int rank, int world);
  bool Advance(int socket, const Message& message, Progress& progress);
  [[noreturn]] void ThrowPeerLost(int peer);

  const int64_t timeout_ns_;
  std::vector<Connection> connections_;
  std::mutex mutex_;
  std::optional<Error> failure_;
  std::map<std::pair<bool, int>, Socket> routes_;
};

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_COLLECTIVES_SOCKET_TRANSPORT_H_
