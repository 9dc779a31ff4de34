// One ordered line of a group's calls. A group has two, for CPU and for device tensors, because
// programs use them from different threads, as an asynchronous checkpoint does.
//
// Collectives take turns. Where one runs depends on what it may wait for:
// - a synchronous one: on the caller's thread and current stream;
// - an asynchronous one that the driver takes as it is: the caller puts it on the channel's stream;
// - any other: on a background thread, since composing it may wait for a peer.
// The callbacks of a background collective's future take the turn after it, and the collectives
// that they call run within that turn. So these keep their place in the program's order, as on
// NCCL, however late each rank gets to them. PowerSGD relies on it. Sends and receives take no
// turn. Each call starts on the caller's thread, which keeps their order, and has a stream of its
// own, and a thread too if more is left to do.
#ifndef TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_
#define TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "distributed/channel/composer.h"
#include "distributed/health/watchdog.h"
#include "distributed/transport/transport.h"

namespace tenon {

using Tensors = std::vector<at::Tensor>;

// A checked call of a collective.
struct Request {
  Call call;
  Tensors outputs, inputs;
  // Either this, for each output and its input (itself, if there are no inputs)...
  std::optional<Step> step = std::nullopt;
  // ...or this, which must hold no tensors of its own.
  std::function<void(Composer&, at::TensorList outputs, at::TensorList inputs)> compose = nullptr;
  bool is_barrier = false;
  // The outputs and inputs are lists by rank, of sizes that `call` does not describe.
  bool has_parts = false;
};

class Channel : public std::enable_shared_from_this<Channel> {
 public:
  // `driver` may be null. `gloo` may be if the driver matches freely. `device` is the one that the
  // driver was offered. With `compare_calls`, the ranks compare each collective before it runs.
  Channel(const Board& board, std::shared_ptr<Transport> driver, std::shared_ptr<Transport> gloo,
          c10::Device device, bool compare_calls);

  const std::shared_ptr<Watchdog>& watchdog() const { return watchdog_; }
  bool served_by_driver() const;

  std::shared_ptr<Job> Submit(Request request, c10::Device device, bool async,
                              std::optional<Milliseconds> timeout);
  // Messages that take one route reach the transport together.
  std::vector<std::shared_ptr<Job>> Submit(std::vector<Message> messages);

  // Runs `callbacks` on a background thread: in the turn after `job`, if no call has taken that.
  void CallBack(const Job& job, std::function<void()> callbacks);

  // Ends all work, and lets go of the transports.
  void Close(const std::string& reason);

 private:
  // Streams that nothing else uses, by device.
  using Streams = std::map<c10::DeviceIndex, StreamLease>;

  // `run` and RunCollective return the event of the job's end.
  void InTurn(Job& job, c10::function_ref<std::shared_ptr<Event>()> run);
  std::shared_ptr<Event> RunCollective(const Job& job, const Request& request);
  void CompareCalls(Transport& transport, const Call& call) const;
  std::shared_ptr<Transport> Settle(Transport& transport, const Job& job);
  void PassTurn();
  void Drain();
  // These need the lock.
  void Enlist(const std::shared_ptr<Job>& job);
  void Defer(std::function<void()> task);

  std::shared_ptr<Job> StartExchange(const std::shared_ptr<Transport>& transport,
                                     std::vector<Message> messages);
  std::function<void()> Exchange(Transport& transport, const Call& call,
                                 const std::vector<Message>& messages);
  void ReceiveFromAnySender(Transport& transport, const Call& call, Message message,
                            uint64_t place);

  // Runs the part of a job that belongs to the caller, or makes the task for the rest of it.
  void RunHere(Job& job, c10::function_ref<void()> run);
  std::function<void()> Later(const std::shared_ptr<Job>& job, std::function<void()> run);
  void AwaitStream(Stream stream);
  std::shared_ptr<Transport> Locked(const std::shared_ptr<Transport>& transport) const;

  Board board_;
  const Membership& group_ = board_.group();
  const c10::Device device_;
  const bool compare_calls_;
  const std::shared_ptr<Watchdog> watchdog_;

  mutable std::mutex mutex_;
  std::shared_ptr<Transport> driver_, gloo_, for_collectives_;
  std::condition_variable turn_ended_;
  uint64_t turn_ = 1, turns_given_ = 0;
  std::deque<std::function<void()>> deferred_;
  bool draining_ = false;

  // These belong to whoever has the turn.
  bool settled_;
  uint64_t last_run_ = 0;  // The number of that collective.
  Streams streams_;
  std::shared_ptr<Job> last_asynchronous_;

  // For a driver that cannot receive from any source: the messages so far, by peer.
  std::recursive_mutex counting_;
  std::vector<uint64_t> sent_, received_;
  uint64_t open_receives_ = 0, matched_receives_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_CHANNEL_H_
