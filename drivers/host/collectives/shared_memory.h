// One rank's view of the memory that a group shares, and of who is still there.
//
// A rank that fails, aborts or closes says why in its RankState. A rank that is killed cannot, so
// each holds a POSIX lock on its own byte of the file: the kernel drops that with the process, and
// unlike a socket it is not kept alive by forked children. Absence fails only the waits that need
// the absent rank, so one that has done its part is free to go.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_SHARED_MEMORY_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_SHARED_MEMORY_H_

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "drivers/host/collectives/event_count.h"
#include "drivers/host/collectives/rendezvous.h"
#include "drivers/host/collectives/ring.h"
#include "drivers/host/runtime/completion.h"
#include "tenon/driver.h"

namespace tenon::host {

inline constexpr uint64_t kCacheLine = 64;

// Which call of the user's some work serves. It has no pointers, so peers can read it.
struct CallName {
  static CallName Of(const TenonCall& call);

  uint64_t sequence;
  char collective[48];
  char detail[128];
};

class SharedMemory {
 public:
  // What a rank shows its peers in one step of a collective. It fits a core's own cache.
  static constexpr uint64_t kSlotBytes = 256 << 10;
  static constexpr uint64_t kCallRecordBytes = 320;

  // Called on every rank. Throws TENON_DECLINED on all if they cannot share memory.
  SharedMemory(const TenonCore* core, const TenonGroup& group, bool single_copy);

  int32_t rank() const { return rank_; }
  int32_t world() const { return world_; }
  const std::string& name() const { return name_; }
  // Unique in this process.
  uint64_t id() const { return id_; }
  Clock::time_point NextDeadline() const { return Deadline(Clock::now(), timeout_ns_); }
  // How long a wait should spin before it sleeps.
  std::chrono::nanoseconds spin() const { return spin_; }
  // Whether this process is a forked child of the one that joined the group.
  bool inherited() const;

  // For collectives. A rank has two call records and two slots, which `turn` alternates between.
  EventCount& barrier_event() const;
  std::atomic<uint64_t>& arrivals(int32_t rank) const;
  // The core on which the rank last reached a barrier.
  std::atomic<int32_t>& core(int32_t rank) const;
  void* call_record(int32_t rank, uint64_t turn) const;
  char* slot(int32_t rank, uint64_t turn) const;
  // Whether every rank can read every other's private memory, with ReadPeer.
  bool single_copy() const { return single_copy_; }
  void ReadPeer(int32_t peer, char* to, const char* from, uint64_t bytes) const;

  // For exchanges.
  EventCount& exchange_event(int32_t rank) const;
  Ring ring(int32_t from, int32_t to) const;

  // Leaves the group, unless this rank already has. Returns its first failure.
  Error Fail(const Error& error);
  // As Fail, naming the call that met `cause`.
  Error FailCall(const CallName& call, const char* label, const std::exception& cause);
  void ThrowIfFailed() const;
  // How many ranks have left, this one included. The killed are not counted.
  uint32_t departures() const;
  // Why `peer` will do no more, if so. It costs a system call.
  std::optional<Error> Absence(int32_t peer) const;
  Error TimedOut(const std::vector<int32_t>& missing) const;

 private:
  struct GroupState;
  struct RankState;
  struct Unmap {
    void operator()(char* address) const;
    uint64_t bytes;
  };

  GroupState& group_state() const;
  RankState& rank_state(int32_t rank) const;
  void Register();
  void InspectPeers(bool single_copy);
  // The other process that holds `rank`'s lock, if any; 0 if it is in another PID namespace.
  std::optional<pid_t> LockHolder(int32_t rank) const;

  const int32_t rank_, world_;
  const std::string name_;
  const int64_t timeout_ns_;
  const uint64_t id_;
  uint64_t cursors_offset_, slots_offset_, rings_offset_;
  FileDescriptor file_;
  std::unique_ptr<char, Unmap> memory_;
  std::vector<pid_t> pids_;
  bool single_copy_ = true;
  std::chrono::nanoseconds spin_;

  std::mutex failing_;
  std::atomic<bool> failed_ = false;
  std::optional<Error> failure_;
};

// A thread that leaves signals to the program's own threads.
std::thread StartThread(const char* name, std::function<void()> body);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_SHARED_MEMORY_H_
