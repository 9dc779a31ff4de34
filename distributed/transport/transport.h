// The few operations that move a group's bytes: the driver's communicator, Gloo, or both together.
#ifndef TENON_DISTRIBUTED_TRANSPORT_TRANSPORT_H_
#define TENON_DISTRIBUTED_TRANSPORT_TRANSPORT_H_

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <tenon/driver.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "distributed/health/call.h"
#include "distributed/health/group_store.h"

namespace c10d {
class Backend;
}

namespace tenon {

enum class Primitive { kAllReduce, kReduceScatter, kAllGather, kBroadcast, kAllToAll };

struct Reduction {
  int32_t op = 0;     // TENON_SUM and so on. 0 where bytes only move.
  double factor = 1;  // Of TENON_PREMUL_SUM.
};

// Sizes and overlap are as for TenonCollective. A broadcast's `in` is its `out`.
struct Step {
  Primitive primitive;
  Reduction reduction = {};
  int root = 0;
  at::Tensor out = {}, in = {};
};

// Apart from every tag of the user's.
inline constexpr int kOwnTag = -1;

struct Message {
  bool is_send;
  int peer;  // Or TENON_ANY_SOURCE.
  int tag;
  at::Tensor data;
  int32_t* source = nullptr;
};

// It takes contiguous tensors on its own device. On a tenon device, work goes on the current
// stream.
class Transport : public Link {
 public:
  Transport(c10::Device device, uint64_t features) : device_(device), features_(features) {}

  c10::Device device() const { return device_; }
  bool Has(uint64_t feature) const { return (features_ & feature) != 0; }
  bool matches_freely() const { return Has(TENON_HAS_TAGS) && Has(TENON_HAS_ANY_SOURCE); }
  bool checks_calls() const final { return Has(TENON_CHECKS_CALLS); }

  // All offer all-gather, broadcast, and the sum of float32 in an all-reduce.
  virtual bool Offers(Primitive primitive, c10::ScalarType dtype, int32_t reduction) const = 0;
  virtual void Run(const Call& call, const Step& step) = 0;

  // Only a driver has it. Puts the messages on the stream, together.
  virtual void Exchange(const Call& /*call*/, const std::vector<Message>& /*messages*/) {
    Lacks("exchanges");
  }

  // Only a driver with the routes extension has these, which tenon/ext/routes.h describes.
  virtual bool has_routes() const { return false; }
  virtual void OpenRoute(bool /*is_send*/, int /*peer*/, void* /*token*/) { Lacks("routes"); }
  virtual bool RouteIsOpen(bool /*is_send*/, int /*peer*/) { return true; }
  virtual void ExchangeInOrder(const Call& /*call*/, const std::vector<Message>& /*messages*/) {
    Lacks("routes");
  }

  // Only a driver with the split extension has these. Every rank calls Split, those of a new group
  // with its `keys` and its `color`. Null on the others, and where the driver declines.
  virtual bool splits() const { return false; }
  virtual std::shared_ptr<Transport> Split(GroupStore* /*keys*/, int /*color*/) { return nullptr; }

  // Only a driver with the batch extension has these. The features are TENON_BATCH_PADS and so on.
  virtual std::optional<uint64_t> batch_features() const { return std::nullopt; }
  // All-gathers or reduce-scatters as one collective. They differ only in their tensors' sizes, and
  // in a gather their dtypes. None is empty.
  virtual void RunBatch(const Call& /*call*/, const std::vector<Step>& /*steps*/) {
    Lacks("batches");
  }

  // Whether it has a driver within each machine and Gloo between them. It then takes lists, but
  // uses the driver only in Run.
  virtual bool spans_machines() const { return false; }

  // Only Gloo has the rest.

  // Whether it offers everything, and RunLists too, on contiguous tensors of any device. In an
  // all-reduce, `out` may then be undefined on the ranks that take no result.
  virtual bool takes_lists() const { return false; }
  // An all-to-all, or with a reduction a reduce-scatter into this rank's output. Lists are by rank,
  // and an undefined tensor stands for an empty one. An output may be this rank's own input, and
  // overlaps no other.
  virtual void RunLists(const Call& /*call*/, at::TensorList /*outs*/, at::TensorList /*ins*/,
                        Reduction /*reduction*/) {
    Lacks("lists");
  }
  // A reduce-scatter in which `out` gets only this rank's own input and those of `senders`. `ins`
  // is undefined for the ranks that expect none from this one. AVG divides by all the ranks.
  virtual void ReduceFrom(const Call& /*call*/, const std::vector<int>& /*senders*/,
                          const at::Tensor& /*out*/, at::TensorList /*ins*/,
                          Reduction /*reduction*/) {
    Lacks("lists");
  }

  // Starts messages of CPU tensors, and never waits for a peer. Receives match in the order in
  // which they were posted. A small send can end before it is matched.
  //
  // `done` is called once, when all have ended or the link has failed, after which their tensors
  // are not touched. It runs on any thread, perhaps this one, with no lock held. It must be quick
  // and not throw, and may call Post.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps them.
  virtual void Post(std::vector<Message> /*messages*/, std::function<void()> /*done*/) {
    Lacks("posted messages");
  }

  // Counters that reach a peer if they can, and never block or fail the link. Only the latest
  // count is sure to arrive. Listen is called once, and `on_notice` runs on the transport's thread.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): an override keeps it.
  virtual void Listen(std::function<void(int peer, uint64_t count)> /*on_notice*/) {
    Lacks("notices");
  }
  virtual void Notify(int /*peer*/, uint64_t /*count*/) { Lacks("notices"); }

 private:
  static void Lacks(const char* what) { TORCH_CHECK(false, "This transport has no ", what, "."); }

  const c10::Device device_;
  const uint64_t features_;
};

// Called on every rank, with a prefix of its own. Null on all if the driver declines on any, which
// `refusal` then explains, or if it has no collectives.
std::shared_ptr<Transport> ConnectDriver(const GroupStore& store, c10::DeviceIndex device,
                                         std::string& refusal);

// One rank's part of that, for any `group` whose ranks have `keys` to themselves.
std::shared_ptr<Transport> OfferToDriver(GroupStore keys, const Membership& group,
                                         c10::DeviceIndex device,
                                         std::optional<std::string>& objection);

// Called like ConnectDriver, once that has given a `refusal`, which this clears if it succeeds.
// Null on all ranks if they have one machine or one each, or if the driver declines those of any.
std::shared_ptr<Transport> ConnectMachines(const GroupStore& store, c10::DeviceIndex device,
                                           std::shared_ptr<Transport> gloo, std::string& refusal);

// `make` constructs a ProcessGroupGloo on this thread, and keeps no reference to it.
std::shared_ptr<Transport> ConnectGloo(c10::function_ref<std::shared_ptr<c10d::Backend>()> make);

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_TRANSPORT_H_
