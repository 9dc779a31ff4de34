#include "drivers/sim/collectives/socket_transport.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <string_view>
#include <system_error>

namespace tenon::sim {
namespace {

std::string LastError() { return std::generic_category().message(errno); }

Socket NewSocket() {
  return Socket(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

std::string NewAddress() {
  std::random_device entropy;
  return "tenon-sim-" + std::to_string(entropy()) + "-" + std::to_string(entropy());
}

// Calls bind or connect on an abstract address.
bool Attach(decltype(connect) call, const Socket& socket, const std::string& name) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

// Publishes this rank's value and returns every rank's.
std::vector<std::string> AllGatherThroughStore(const TenonCore& core, const TenonGroup& group,
                                               const std::string& topic, const std::string& value) {
  const auto key = [&](int rank) { return topic + "/" + std::to_string(rank); };
  TenonStatus status =
      core.store_set(group.store, key(group.rank).c_str(), value.data(), value.size());
  if (status != TENON_OK)
    throw Error(status, "The store of group ", group.name, " cannot be written.");
  std::vector<std::string> values;
  for (int rank = 0; rank < group.world; ++rank) {
    char text[256];
    size_t length = 0;
    status = core.store_get(group.store, key(rank).c_str(), text, sizeof(text), &length);
    if (status != TENON_OK)
      throw Error(status, "Rank ", rank, " did not join group ", group.name, ".");
    values.emplace_back(text, std::min(length, sizeof(text)));
  }
  return values;
}

}  // namespace

// On the wire, a message is its length and then its bytes.
struct SocketTransport::Progress {
  uint64_t length;
  uint64_t moved = 0;
  bool done = false;
};

SocketTransport::SocketTransport(const TenonCore& core, const TenonGroup& group)
    : timeout_ns_(group.timeout_ns), connections_(group.world * kChannelCount) {
  const std::string address = NewAddress();
  const Socket listener = NewSocket();
  std::string problem;
  if (!Attach(bind, listener, address) || listen(listener.get(), SOMAXCONN) != 0) {
    problem = "cannot listen on a unix socket (" + LastError() + ")";
  }
  const auto addresses = AllGatherThroughStore(core, group, "address", address);
  if (problem.empty()) problem = Connect(addresses, group.rank);
  // After this round all ranks reach one verdict, and every connection waits in a backlog.
  const auto problems = AllGatherThroughStore(core, group, "problem", problem);
  for (int rank = 0; rank < group.world; ++rank) {
    if (problems[rank].empty()) continue;
    throw Error(TENON_DECLINED, "Rank ", rank, " ", problems[rank],
                ". The sim driver joins the processes of one machine only.");
  }
  Accept(listener, group.rank, group.world);
}

std::string SocketTransport::Connect(const std::vector<std::string>& addresses, int rank) {
  for (int index = 0; index < rank * kChannelCount; ++index) {
    const int peer = index / kChannelCount;
    const int index_at_peer = rank * kChannelCount + index % kChannelCount;
    const Socket& socket = connections_[index].socket = NewSocket();
    if (!Attach(connect, socket, addresses[peer]) ||
        send(socket.get(), &index_at_peer, sizeof(int), MSG_NOSIGNAL) != sizeof(int)) {
      return "cannot reach rank " + std::to_string(peer) + " (" + LastError() + ")";
    }
  }
  return "";
}

void SocketTransport::OpenRoute(bool is_send, int peer, char* token) {
  const std::lock_guard lock(mutex_);
  const auto [route, fresh] = routes_.try_emplace({is_send, peer}, NewSocket());
  Require(fresh, "A route of rank ", peer, " was opened twice.");
  const Socket& socket = route->second;
  const std::string address = is_send ? NewAddress() : token;
  std::copy_n(address.c_str(), address.size() + 1, token);
  if (is_send ? Attach(bind, socket, address) && listen(socket.get(), 1) == 0
              : Attach(connect, socket, address)) {
    return;
  }
  throw Error(TENON_FAILED, "A route of rank ", peer, " cannot be opened (", LastError(), ").");
}

bool SocketTransport::RouteIsOpen(bool is_send, int peer) {
  const std::lock_guard lock(mutex_);
  const auto route = routes_.find({is_send, peer});
  Require(route != routes_.end(), "A route of rank ", peer, " was never opened.");
  pollfd listener = {route->second.get(), POLLIN, 0};
  return !is_send || poll(&listener, 1, 0) == 1;
}

void SocketTransport::Accept(const Socket& listener, int rank, int world) {
  const int first = (rank + 1) * kChannelCount, end = world * kChannelCount;
  for (int accepted = first; accepted < end; ++accepted) {
    Socket socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    ucred caller = {};
    socklen_t size = sizeof(caller);
    int index = -1;
    if (socket.get() < 0 ||
        getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &caller, &size) != 0) {
      throw Error(TENON_FAILED, "Rank ", rank, " cannot accept its peers (", LastError(), ").");
    }
    // Abstract addresses have no permissions of their own.
    if (caller.uid != geteuid() || recv(socket.get(), &index, sizeof(int), 0) != sizeof(int) ||
        index < first || index >= end || connections_[index].socket.get() >= 0) {
      throw Error(TENON_FAILED, "A process outside the group connected to rank ", rank, ".");
    }
    connections_[index].socket = std::move(socket);
  }
}

void SocketTransport::AssignSequenceNumbers(Channel channel, std::vector<Message>& messages) {
  for (Message& message : messages) {
    message.sequence = connection(channel, message.peer).issued[message.is_send]++;
  }
}

void SocketTransport::SendAndReceive(Channel channel, const std::vector<Message>& messages) {
  using Clock = std::chrono::steady_clock;
  std::vector<Progress> progress;
  progress.reserve(messages.size());
  for (const Message& message : messages) progress.push_back({.length = message.bytes});
  const auto start = Clock::now();
  while (true) {
    ThrowIfFailed();
    std::vector<pollfd> blocked;
    int late_peer = -1, pause_ms = 100;
    for (size_t i = 0; i < messages.size(); ++i) {
      if (progress[i].done) continue;
      const Message& message = messages[i];
      Connection& route = connection(channel, message.peer);
      if (route.completed[message.is_send] != message.sequence) {
        pause_ms = 1;  // An earlier message is on another stream, and no socket tells its end.
      } else if (Advance(route.socket.get(), message, progress[i])) {
        progress[i].done = true;
        ++route.completed[message.is_send];
        continue;
      } else {
        blocked.push_back({route.socket.get(), message.is_send ? short{POLLOUT} : short{POLLIN}});
      }
      late_peer = message.peer;
    }
    if (late_peer < 0) return;
    if (timeout_ns_ >= 0 && Clock::now() - start > std::chrono::nanoseconds(timeout_ns_)) {
      throw Error(TENON_TIMED_OUT, "timed out after ", timeout_ns_ / 1'000'000,
                  " ms waiting for rank ", late_peer);
    }
    poll(blocked.data(), blocked.size(), pause_ms);
  }
}

// Moves what the socket allows without blocking, and says whether the message is complete.
bool SocketTransport::Advance(int socket, const Message& message, Progress& progress) {
  constexpr uint64_t kHeader = sizeof(progress.length);
  while (progress.moved < kHeader + message.bytes) {
    const bool in_header = progress.moved < kHeader;
    std::byte* next = in_header ? reinterpret_cast<std::byte*>(&progress.length) + progress.moved
                                : message.data + (progress.moved - kHeader);
    const uint64_t left = kHeader + (in_header ? 0 : message.bytes) - progress.moved;
    const ssize_t moved =
        message.is_send ? send(socket, next, left, MSG_NOSIGNAL) : recv(socket, next, left, 0);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (moved <= 0) ThrowPeerLost(message.peer);
    progress.moved += moved;
    if (progress.moved == kHeader && progress.length != message.bytes) {
      throw Error(TENON_FAILED, "rank ", message.peer, " sent ", progress.length, " bytes where ",
                  message.bytes, " were expected");
    }
  }
  return true;
}

void SocketTransport::ThrowPeerLost(int peer) {
  char cause[1024];
  const ssize_t length =
      recv(connection(kCauseChannel, peer).socket.get(), cause, sizeof(cause), MSG_PEEK);
  if (length <= 0) throw Error(TENON_FAILED, "rank ", peer, " has exited or was killed");
  throw Error(TENON_FAILED, "rank ", peer, " has left: ", std::string(cause, length));
}

void SocketTransport::Fail(const Error& error) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  failure_ = error;
  const std::string_view cause = error.what();
  for (size_t i = kCauseChannel; i < connections_.size(); i += kChannelCount) {
    send(connections_[i].socket.get(), cause.data(), cause.size(), MSG_NOSIGNAL);
  }
  for (const Connection& each : connections_) shutdown(each.socket.get(), SHUT_RDWR);
}

void SocketTransport::ThrowIfFailed() {
  const std::lock_guard lock(mutex_);
  if (failure_) throw Error(*failure_);
}

}  // namespace tenon::sim
