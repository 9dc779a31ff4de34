// Sends and receives. Each direction between two ranks is a ring that carries whole messages in
// turn, and no step here blocks, so every direction moves alone. A message that stands before the
// one a receive wants is set aside in private memory, which lets tags be received in any order.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_EXCHANGES_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_EXCHANGES_H_

#include <condition_variable>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "drivers/host/collectives/shared_memory.h"
#include "drivers/host/runtime/stream.h"
#include "tenon/driver.h"

namespace tenon::host {

class Exchanges {
 public:
  Exchanges(const TenonCore* core, std::shared_ptr<SharedMemory> shared);

  void Submit(const TenonLaunch& launch, const TenonExchange& call);
  // Ends the thread. The group must have failed first, so that no work is left waiting.
  void Close();

 private:
  struct Exchange;

  struct Transfer {
    Exchange* exchange;
    bool is_send;
    int32_t peer;  // An any-source receive gets its own once it is matched.
    int32_t tag;
    char* data;
    uint64_t bytes;
    int32_t* source;
    uint64_t moved = 0;
    bool matched = false;  // Its header is written, or read.
    bool done = false;
  };

  struct Exchange {
    CallName name;
    std::string label;
    Completions earlier;
    std::shared_ptr<Completion> completion;
    bool in_background;
    std::vector<Transfer> transfers;
    bool started = false;
    Clock::time_point deadline;
  };

  struct Header {
    int64_t tag;
    uint64_t bytes;
  };

  // A message whose header has been read.
  struct Message {
    int32_t peer;
    Header header;
    uint64_t received = 0;
    Transfer* receive = nullptr;
    std::unique_ptr<char[]> set_aside;  // Where it goes while it has no receive.
  };

  struct Peer {
    Transfer* sending = nullptr;
    std::optional<std::list<Message>::iterator> arriving;
    std::optional<Error> absence;
  };

  void Serve();
  // Moves all exchanges on, and then waits a while for an event, unless `wanted` has finished.
  void Advance(std::unique_lock<std::mutex>& lock, const Completion* wanted);
  // Step, Send, Receive and RetireFinished return whether anything moved.
  bool Step();
  void NoteAbsences();
  // The transfers that may move now, in the order of their calls.
  std::vector<Transfer*> Eligible();
  bool Send(Transfer& send);
  bool Receive(int32_t peer, std::vector<Transfer*>& unmatched);
  void Match(std::list<Message>::iterator message, Transfer& receive);
  void CheckReachable(const Transfer& transfer) const;
  bool RetireFinished();
  void CheckDeadline(const Exchange& exchange, Clock::time_point now) const;
  void FailAll(const Error& failure);

  const TenonCore* core_;
  const std::shared_ptr<SharedMemory> shared_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::thread thread_;
  bool closing_ = false;
  uint64_t submitted_ = 0, in_background_ = 0;
  std::list<Exchange> exchanges_;
  const Exchange* current_ = nullptr;  // The one to blame for an exception.
  std::list<Message> messages_;
  // Those that have no receive, by tag, in the order of their arrival.
  std::multimap<int64_t, std::list<Message>::iterator> unclaimed_;
  std::vector<Peer> peers_;
  Clock::time_point next_liveness_check_;
  uint32_t departures_ = 0;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_EXCHANGES_H_
