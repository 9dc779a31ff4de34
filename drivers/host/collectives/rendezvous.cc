#include "drivers/host/collectives/rendezvous.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "drivers/common/error.h"
#include "drivers/host/runtime/completion.h"

namespace tenon::host {
namespace {

using drivers::Join;

FileDescriptor NewSocket() {
  return FileDescriptor(
      CheckSystem(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "open a socket"));
}

// Calls bind or connect with an abstract address.
int CallWithAddress(decltype(connect) function, const FileDescriptor& socket,
                    const std::string& name) {
  sockaddr_un address{AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return function(socket.get(), reinterpret_cast<sockaddr*>(&address),
                  offsetof(sockaddr_un, sun_path) + 1 + length);
}

bool IsOwnUser(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

// One byte, with room for a descriptor beside it.
struct DescriptorMessage {
  char byte = 0;
  iovec data = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr message = {nullptr, 0, &data, 1, control, sizeof(control), 0};
};

// Every rank has connected by now, so the queue holds them all.
void SendToQueued(const FileDescriptor& listener, const FileDescriptor& file, int32_t peers) {
  while (peers > 0) {
    const FileDescriptor peer(
        CheckSystem(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
    if (!IsOwnUser(peer)) continue;
    DescriptorMessage envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    const int number = file.get();
    std::memcpy(CMSG_DATA(header), &number, sizeof(number));
    CheckSystem(sendmsg(peer.get(), &envelope.message, MSG_NOSIGNAL), "send shared memory");
    --peers;
  }
}

}  // namespace

int CheckSystem(int64_t result, const char* action) {
  if (result < 0) throw Error(TENON_FAILED, "cannot ", action, " (", std::strerror(errno), ")");
  return result;
}

uint64_t RandomWord() {
  uint64_t word = 0;
  CheckSystem(getrandom(&word, sizeof(word), 0), "get random bytes");
  return word;
}

void Rendezvous::Set(const std::string& key, const std::string& value) {
  drivers::CheckCore(core_->store_set(group_.store, key.c_str(), value.data(), value.size()));
}

std::string Rendezvous::Get(const std::string& key, const std::string& writer) {
  char value[512];
  size_t length = 0;
  const TenonStatus status =
      core_->store_get(group_.store, key.c_str(), value, sizeof(value), &length);
  if (status == TENON_TIMED_OUT) {
    throw Error(status, "timed out waiting for ", writer, " to join group ", group_.name);
  }
  drivers::CheckCore(status);
  return {value, std::min(length, sizeof(value))};
}

void Rendezvous::RunOnAllRanks(const std::function<void()>& step) {
  const std::string fine = "ok", key = Join("step", ++steps_, ".rank");
  std::string outcome = fine;
  try {
    step();
  } catch (const Error& error) {
    if (error.status() != TENON_FAILED) throw;
    outcome = Join("rank ", group_.rank, " ", error.what());
  }
  // Rank 0 reads every outcome and gives the verdict, so that the others read one key each.
  if (group_.rank == 0) {
    for (int32_t rank = 1; rank < group_.world && outcome == fine; ++rank) {
      outcome = Get(Join(key, rank), Join("rank ", rank));
    }
    Set(Join(key, 0), outcome);
  } else {
    Set(Join(key, group_.rank), outcome);
    outcome = Get(Join(key, 0), "rank 0, or a rank that it waits for,");
  }
  if (outcome != fine) throw Error(TENON_DECLINED, outcome);
}

FileDescriptor Rendezvous::ReceiveFile(const FileDescriptor& socket) {
  const Clock::time_point deadline = Deadline(Clock::now(), group_.timeout_ns);
  for (pollfd ready = {socket.get(), POLLIN}; poll(&ready, 1, kPollInterval.count()) <= 0;) {
    if (core_->interrupted()) throw Error(TENON_INTERRUPTED, "interrupted while joining a group");
    if (Clock::now() >= deadline) throw Error(TENON_FAILED, "timed out waiting for rank 0");
  }
  DescriptorMessage envelope;
  CheckSystem(recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC), "receive shared memory");
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (header == nullptr || header->cmsg_type != SCM_RIGHTS) {
    throw Error(TENON_FAILED, "received no shared memory from rank 0");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof(number));
  return FileDescriptor(number);
}

FileDescriptor Rendezvous::ShareFile(uint64_t bytes) {
  FileDescriptor file, socket;
  RunOnAllRanks([&] {
    socket = NewSocket();
    if (group_.rank != 0) return;
    file = FileDescriptor(CheckSystem(memfd_create("tenon", MFD_CLOEXEC), "create shared memory"));
    CheckSystem(fchmod(file.get(), 0600), "protect shared memory");
    CheckSystem(ftruncate(file.get(), bytes), "size shared memory");
    const std::string name = Join("tenon-", std::hex, RandomWord(), RandomWord());
    CheckSystem(CallWithAddress(bind, socket, name), "name a socket");
    CheckSystem(listen(socket.get(), SOMAXCONN), "listen on a socket");
    Set("address", name);
  });
  RunOnAllRanks([&] {
    if (group_.rank == 0) return;
    CheckSystem(CallWithAddress(connect, socket, Get("address", "rank 0")),
                "share memory with rank 0, which is on another machine or in another network "
                "namespace");
    if (!IsOwnUser(socket)) throw Error(TENON_FAILED, "runs as another user than rank 0");
  });
  RunOnAllRanks([&] {
    // Closed on any way out of this step, which ends the wait of the ranks that got nothing.
    const FileDescriptor closing = std::move(socket);
    if (group_.rank == 0) return SendToQueued(closing, file, group_.world - 1);
    file = ReceiveFile(closing);
    struct stat status{};
    CheckSystem(fstat(file.get(), &status), "inspect shared memory");
    if (static_cast<uint64_t>(status.st_size) != bytes) {
      throw Error(TENON_FAILED, "runs another version of the host driver than rank 0");
    }
  });
  return file;
}

}  // namespace tenon::host
