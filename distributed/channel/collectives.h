// Runs a channel's collectives in the order in which the program called them.
//
// Every rank must hand its collectives to the transport in the same order, yet they run on
// different threads. So each takes a numbered turn when it is called, and waits until the turn
// before it has been launched. Where it runs depends on what it may wait for:
// - a synchronous one: on the caller's thread and current stream;
// - an asynchronous one that the driver takes as it is, and whose inputs are ready: the caller puts
//   it on the channel's stream;
// - any other: on a background thread, since it must wait for its inputs, or for a peer.
//
// A future's callback may call collectives too, as PowerSGD's do:
//
//     all_reduce(a, async_op=True).get_future().then(lambda _: all_reduce(b))
//     all_reduce(c)
//
// On NCCL the callback runs at once, so the order is a, b, c. Here `a` may still be in the
// background, and `b` would race with `c`, differently on each rank. So asking for the future
// reserves the turn after `a` for its callbacks, and whatever they call runs during that turn.
#ifndef TENON_DISTRIBUTED_CHANNEL_COLLECTIVES_H_
#define TENON_DISTRIBUTED_CHANNEL_COLLECTIVES_H_

#include <c10/util/FunctionRef.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/stream/event.h"
#include "distributed/channel/composer.h"
#include "distributed/channel/run_job.h"

namespace tenon {

using Tensors = std::vector<at::Tensor>;

// A checked call of a collective.
struct Request {
  Call call;
  Tensors outputs, inputs;
  // Either this, for each output and its input (itself, if there are no inputs)...
  std::optional<Step> step = std::nullopt;
  // ...or this, which must hold no tensors of its own. With both, this runs the steps as a batch.
  std::function<void(Composer&, at::TensorList outputs, at::TensorList inputs)> compose = nullptr;
  bool is_barrier = false;
  // The outputs and inputs are lists by rank, of sizes that `call` does not describe.
  bool has_parts = false;
};

class Collectives : public std::enable_shared_from_this<Collectives> {
 public:
  // Channel's constructor describes the arguments.
  Collectives(const GroupStore& store, std::shared_ptr<Watchdog> watchdog,
              const std::shared_ptr<Transport>& driver, std::shared_ptr<Transport> gloo,
              c10::Device device, bool compare_calls);

  std::shared_ptr<Job> Submit(Request request, c10::Device device, bool async,
                              std::optional<Milliseconds> timeout);
  // Runs `callbacks` on a background thread in the turn after `job`, unless a call has taken that.
  bool CallBackInTurn(const Job& job, const std::function<void()>& callbacks);

  // Throws after Close.
  std::shared_ptr<Transport> transport() const;
  void Close();

 private:
  // `run` and RunCollective return the event of the job's end.
  void InTurn(Job& job, c10::function_ref<std::shared_ptr<Event>()> run);
  std::shared_ptr<Event> RunCollective(const Job& job, const Request& request);
  void CompareCalls(Transport& transport, const Call& call) const;
  std::shared_ptr<Transport> ChooseTransport(Transport& transport, const Job& job);
  std::shared_ptr<Transport> ConnectApart(Composer& composer);
  void PassTurn();
  void Drain();
  // These need the lock.
  bool InputsAreSound(const Job& job, const Event& ready) const;
  void Enqueue(const std::shared_ptr<Job>& job);
  void Defer(std::function<void()> task);

  GroupStore store_;
  const Membership& group_ = store_.group();
  const c10::Device device_;
  const bool compare_calls_;
  const std::shared_ptr<Watchdog> watchdog_;

  mutable std::mutex mutex_;
  std::shared_ptr<Transport> gloo_, transport_, apart_;
  std::condition_variable turn_ended_;
  uint64_t turn_ = 1, turns_given_ = 0;
  std::deque<std::function<void()>> deferred_;
  bool draining_ = false;

  // These belong to whoever has the turn.
  bool transport_chosen_;
  bool carries_messages_ = true;  // The user's, beside the collectives.
  bool has_run_all_to_all_ = false;
  uint64_t last_run_ = 0;  // The number of that collective.
  LeasedStreams streams_;
  std::shared_ptr<Job> last_asynchronous_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_COLLECTIVES_H_
