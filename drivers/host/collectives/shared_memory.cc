#include "drivers/host/collectives/shared_memory.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <string_view>

namespace tenon::host {

using drivers::Join;

namespace {

// Every collective asks for it, and getpid is a system call.
pid_t this_process = [] {
  pthread_atfork(nullptr, nullptr, [] { this_process = getpid(); });
  return getpid();
}();

}  // namespace

bool SharedMemory::inherited() const { return this_process != pids_[rank_]; }

struct alignas(128) SharedMemory::GroupState {
  EventCount barrier_event;
  alignas(64) std::atomic<uint32_t> departures;
};

struct alignas(128) SharedMemory::RankState {
  std::atomic<uint64_t> arrivals;
  std::atomic<int32_t> core;
  alignas(64) char call_records[2][kCallRecordBytes];
  EventCount exchange_event;
  std::atomic<TenonStatus> departure;  // TENON_OK while the rank is here.
  char reason[1024];
  // Set while joining.
  pid_t pid;
  cpu_set_t cores;
  uint64_t token;
  const char* token_address;
  bool reads_peers;
};

namespace {

constexpr int32_t kMostRanks = 1024;
// Longer than a sleeping peer takes to wake, or two ranks would keep putting each other to sleep.
constexpr std::chrono::microseconds kSpin{100};
// With more ranks than cores, the awaited peer may need this very core.
constexpr std::chrono::microseconds kOversubscribedSpin{2};

std::atomic<uint64_t> groups_joined = 0;

struct flock LockOn(int32_t rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

ssize_t ReadProcess(pid_t pid, void* to, const char* from, uint64_t bytes) {
  const iovec local = {to, bytes}, remote = {const_cast<char*>(from), bytes};
  return process_vm_readv(pid, &local, 1, &remote, 1, 0);
}

Error Gone(int32_t peer) { return Error(TENON_FAILED, "rank ", peer, " has exited or was killed"); }

// `to` must be zeroed.
template <size_t kSize>
void CopyText(char (&to)[kSize], const char* from) {
  if (from != nullptr) std::string_view(from).copy(to, kSize - 1);
}

}  // namespace

CallName CallName::Of(const TenonCall& call) {
  CallName name{call.sequence};
  CopyText(name.collective, call.collective);
  CopyText(name.detail, call.detail);
  return name;
}

SharedMemory::SharedMemory(const TenonCore* core, const TenonGroup& group, bool single_copy)
    : rank_(group.rank),
      world_(group.world),
      name_(group.name),
      timeout_ns_(group.timeout_ns),
      id_(++groups_joined) {
  if (rank_ < 0 || rank_ >= world_) {
    throw Error(TENON_INVALID, "there is no rank ", rank_, " in a group of ", world_);
  }
  if (world_ > kMostRanks) {
    throw Error(TENON_DECLINED, "shared memory serves at most ", kMostRanks, " ranks");
  }
  // Only the pages that get used take up memory.
  const uint64_t pairs = world_ * world_;
  cursors_offset_ = sizeof(GroupState) + world_ * sizeof(RankState);
  slots_offset_ = (cursors_offset_ + pairs * sizeof(Ring::Cursors) + 4095) / 4096 * 4096;
  rings_offset_ = slots_offset_ + world_ * 2 * kSlotBytes;
  const uint64_t bytes = rings_offset_ + pairs * Ring::kCapacity;

  Rendezvous rendezvous(core, group);
  file_ = rendezvous.ShareFile(bytes);
  rendezvous.RunOnAllRanks([&] {
    void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    CheckSystem(address == MAP_FAILED ? -1 : 0, "map shared memory");
    memory_ = {static_cast<char*>(address), Unmap{bytes}};
    madvise(address, bytes, MADV_DONTFORK);
    madvise(address, bytes, MADV_DONTDUMP);
    Register();
  });
  rendezvous.RunOnAllRanks([&] { InspectPeers(single_copy); });

  cpu_set_t cores{};
  for (int32_t rank = 0; rank < world_; ++rank) {
    CPU_OR(&cores, &cores, &rank_state(rank).cores);
    single_copy_ &= rank_state(rank).reads_peers;
  }
  spin_ = CPU_COUNT(&cores) >= world_ ? kSpin : kOversubscribedSpin;
}

void SharedMemory::Register() {
  struct flock lock = LockOn(rank_);
  CheckSystem(fcntl(file_.get(), F_SETLK, &lock), "lock shared memory");
  RankState& mine = rank_state(rank_);
  mine.pid = getpid();
  sched_getaffinity(0, sizeof(mine.cores), &mine.cores);
  mine.token = RandomWord();
  mine.token_address = reinterpret_cast<const char*>(&mine.token);
}

void SharedMemory::InspectPeers(bool single_copy) {
  for (int32_t rank = 0; rank < world_; ++rank) {
    const RankState& peer = rank_state(rank);
    pids_.push_back(LockHolder(rank).value_or(peer.pid == getpid() ? getpid() : 0));
    uint64_t token = 0;
    single_copy = single_copy && pids_[rank] > 0 &&
                  ReadProcess(pids_[rank], &token, peer.token_address, sizeof(token)) > 0 &&
                  token == peer.token;
  }
  rank_state(rank_).reads_peers = single_copy;
}

std::optional<pid_t> SharedMemory::LockHolder(int32_t rank) const {
  struct flock lock = LockOn(rank);
  CheckSystem(fcntl(file_.get(), F_GETLK, &lock), "read a lock on shared memory");
  return lock.l_type == F_UNLCK ? std::nullopt : std::optional(lock.l_pid);
}

void SharedMemory::Unmap::operator()(char* address) const { munmap(address, bytes); }

SharedMemory::GroupState& SharedMemory::group_state() const {
  return *reinterpret_cast<GroupState*>(memory_.get());
}
SharedMemory::RankState& SharedMemory::rank_state(int32_t rank) const {
  return reinterpret_cast<RankState*>(memory_.get() + sizeof(GroupState))[rank];
}
EventCount& SharedMemory::barrier_event() const { return group_state().barrier_event; }
EventCount& SharedMemory::exchange_event(int32_t rank) const {
  return rank_state(rank).exchange_event;
}
uint32_t SharedMemory::departures() const { return group_state().departures; }
std::atomic<uint64_t>& SharedMemory::arrivals(int32_t rank) const {
  return rank_state(rank).arrivals;
}
std::atomic<int32_t>& SharedMemory::core(int32_t rank) const { return rank_state(rank).core; }
void* SharedMemory::call_record(int32_t rank, uint64_t turn) const {
  return rank_state(rank).call_records[turn % 2];
}

char* SharedMemory::slot(int32_t rank, uint64_t turn) const {
  return memory_.get() + slots_offset_ + (rank * 2 + turn % 2) * kSlotBytes;
}

Ring SharedMemory::ring(int32_t from, int32_t to) const {
  const uint64_t pair = to * world_ + from;
  return {reinterpret_cast<Ring::Cursors*>(memory_.get() + cursors_offset_)[pair],
          memory_.get() + rings_offset_ + pair * Ring::kCapacity};
}

void SharedMemory::ReadPeer(int32_t peer, char* to, const char* from, uint64_t bytes) const {
  // Short enough for an abort to be prompt.
  constexpr uint64_t kLongestRead = 16 << 20;
  for (uint64_t done = 0; done < bytes;) {
    ThrowIfFailed();
    const ssize_t count =
        ReadProcess(pids_[peer], to + done, from + done, std::min(kLongestRead, bytes - done));
    if (count <= 0) {
      const int cause = errno;
      if (const std::optional<Error> absence = Absence(peer)) throw Error(*absence);
      if (cause == ESRCH) throw Gone(peer);
      throw Error(TENON_FAILED, "cannot read the memory of rank ", peer, " (", std::strerror(cause),
                  "). TENON_HOST_SINGLE_COPY=0 avoids the need");
    }
    done += count;
  }
}

Error SharedMemory::Fail(const Error& error) {
  const std::lock_guard lock(failing_);
  if (failure_) return *failure_;
  failure_ = error;
  // Peers learn of it first: once this rank's work ends, the memory they are reading may be reused.
  CopyText(rank_state(rank_).reason, error.what());
  rank_state(rank_).departure = error.status() == TENON_TIMED_OUT ? TENON_TIMED_OUT : TENON_FAILED;
  ++group_state().departures;
  failed_ = true;
  barrier_event().Notify();
  for (int32_t rank = 0; rank < world_; ++rank) exchange_event(rank).Notify();
  return error;
}

Error SharedMemory::FailCall(const CallName& call, const char* label, const std::exception& cause) {
  const bool plain = *label == '\0' || std::string_view(label) == call.collective;
  const auto* error = dynamic_cast<const Error*>(&cause);
  return Fail(Error(error ? error->status() : TENON_FAILED, call.collective, " #", call.sequence,
                    " on group ", name_, plain ? "" : Join(" (", label, ")"), ": ", cause.what()));
}

void SharedMemory::ThrowIfFailed() const {
  if (failed_) throw Error(*failure_);
}

std::optional<Error> SharedMemory::Absence(int32_t peer) const {
  // In this order, because a rank gives its reason before it gives up its lock.
  const bool alive = pids_[peer] == pids_[rank_] || LockHolder(peer);
  if (const TenonStatus status = rank_state(peer).departure; status != TENON_OK) {
    return Error(status, "rank ", peer, " has left: ", rank_state(peer).reason);
  }
  return alive ? std::nullopt : std::optional(Gone(peer));
}

Error SharedMemory::TimedOut(const std::vector<int32_t>& missing) const {
  std::string ranks;
  for (const int32_t rank : missing) ranks += Join(ranks.empty() ? "" : ", ", "rank ", rank);
  return Error(TENON_TIMED_OUT, "timed out after ", timeout_ns_ / 1e9, " s waiting for ", ranks);
}

std::thread StartThread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace tenon::host
