// Level 3, with the required features only, so that the core has to compose the others. Every rank
// sends to every other and reduces in rank order, which gives all of them the same bits.
#include "drivers/sim/collectives/collectives.h"

#include <algorithm>
#include <span>
#include <utility>

#include "drivers/sim/collectives/socket_transport.h"
#include "drivers/sim/kernels/support/arithmetic.h"
#include "drivers/sim/kernels/support/view.h"
#include "drivers/sim/runtime/job.h"

struct TenonCommunicator {
  TenonCommunicator(const TenonCore& core, const TenonGroup& group)
      : device(group.device), rank(group.rank), world(group.world), transport(core, group) {}

  const int device, rank, world;
  tenon::sim::SocketTransport transport;
  // Makes the order of the messages the order of the streams' queues.
  std::mutex submit_mutex;
  // Where the latest collective ends.
  std::shared_ptr<TenonStream> last_stream;
  uint64_t last_position = 0;
};

namespace tenon::sim {
namespace {

// A launch that moves messages and then, optionally, computes.
class Transfer : public Job {
 public:
  Transfer(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch)
      : Job(context, launch), context_(context), comm_(context->communicators.Find(handle)) {
    Require(launch->device == comm_->device, "A launch on device ", launch->device,
            " names a communicator of device ", comm_->device, ".");
  }

  // Messages between this rank and itself are left out.
  void Add(const Message& message) {
    if (message.peer != comm_->rank) messages_.push_back(message);
  }

  void Start(Channel channel, std::function<void()> finish = [] {}) {
    const std::lock_guard lock(comm_->submit_mutex);
    const bool ordered = channel == kCollectiveChannel;
    if (ordered && comm_->last_stream) stream()->Follow(comm_->last_stream, comm_->last_position);
    comm_->transport.AssignSequenceNumbers(channel, messages_);
    Submit([channel, comm = comm_, messages = std::move(messages_), finish = std::move(finish),
            faulty = context_->FaultDue(kCollective)] {
      try {
        if (faulty) throw Error(TENON_FAILED, "injected collective fault");
        comm->transport.SendAndReceive(channel, messages);
        finish();
      } catch (...) {
        comm->transport.Fail(CurrentError());
        comm->transport.ThrowIfFailed();
      }
    });
    if (!ordered) return;
    comm_->last_stream = stream();
    comm_->last_position = stream()->end();
  }

 private:
  TenonContext* context_;
  std::shared_ptr<TenonCommunicator> comm_;
  std::vector<Message> messages_;
};

template <typename T>
void Combine(int reduction, const std::vector<View>& parts, const View& out) {
  constexpr T (*kOperations[])(T, T) = {Add<T>, Multiply<T>, Minimum<T>, Maximum<T>};
  std::vector<T> result = parts[0].Read<T>();
  for (const View& part : std::span(parts).subspan(1)) {
    std::ranges::transform(result, part.Read<T>(), result.begin(),
                           kOperations[reduction - TENON_SUM]);
  }
  out.Write(result);
}

// These add a collective's messages to a transfer, and return what must follow their arrival.
using Finish = std::function<void()>;
using Plan = Finish(Transfer&, const TenonCommunicator*, const TenonCollective*);

// all_reduce sends its whole input to each rank, and reduce_scatter that rank's part.
template <bool kScatter>
Finish Reduce(Transfer& transfer, const TenonCommunicator* comm,
              const TenonCollective* collective) {
  const TenonDtype dtype = collective->dtype;
  const int reduction = collective->reduction;
  Require(TENON_SUM <= reduction && reduction <= TENON_MAX, "Reduction ", reduction,
          " was not offered.");
  Require(dtype != TENON_BOOL && dtype != TENON_INT16 && !IsComplex(dtype), "Dtype ", dtype,
          " was not offered.");
  const uint64_t bytes = collective->count * ElementSize(dtype);
  std::byte* in = transfer.Local(collective->in, kScatter ? comm->world * bytes : bytes);
  const View out = View::Dense(transfer.Local(collective->out, bytes), dtype, collective->count);
  const auto inbox = std::make_shared<std::vector<std::byte>>(comm->world * bytes);
  std::vector<View> parts;
  for (int peer = 0; peer < comm->world; ++peer) {
    std::byte* theirs = kScatter ? in + peer * bytes : in;
    std::byte* received = inbox->data() + peer * bytes;
    transfer.Add({peer, true, theirs, bytes});
    transfer.Add({peer, false, received, bytes});
    parts.push_back(View::Dense(peer == comm->rank ? theirs : received, dtype, collective->count));
  }
  return [inbox, reduction, parts, out] {
    WithComputeType(out.dtype, [&]<typename T>(T) {
      if constexpr (std::is_arithmetic_v<T>) Combine<T>(reduction, parts, out);
    });
  };
}

Finish AllGather(Transfer& transfer, const TenonCommunicator* comm,
                 const TenonCollective* collective) {
  Require(collective->dtype == TENON_UINT8, "all_gather takes bytes.");
  const uint64_t bytes = collective->count;
  std::byte* in = transfer.Local(collective->in, bytes);
  std::byte* out = transfer.Local(collective->out, comm->world * bytes);
  for (int peer = 0; peer < comm->world; ++peer) {
    transfer.Add({peer, true, in, bytes});
    transfer.Add({peer, false, out + peer * bytes, bytes});
  }
  return [in, bytes, own = out + comm->rank * bytes] {
    if (own != in) std::copy_n(in, bytes, own);
  };
}

template <Plan plan>
void Single(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
            const TenonCollective* collective) {
  Transfer transfer(context, comm, launch);
  transfer.Start(kCollectiveChannel, plan(transfer, comm, collective));
}

template <Plan plan>
void Batch(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
           const TenonBatch* batch) {
  Transfer transfer(context, comm, launch);
  Require(batch->count >= 1, "A batch has no entries.");
  Require(batch->in_dtype == batch->dtype, "Widening was not offered.");
  std::vector<Finish> finishes;
  for (const TenonBatchEntry* entry : std::span(batch->entries, batch->count)) {
    Require(entry->count >= 1, "An entry of a batch is empty.");
    Require(entry->in_count == entry->count * (plan == AllGather ? 1 : comm->world),
            "Padding was not offered.");
    const TenonCollective one = {.out = entry->out,
                                 .in = entry->in,
                                 .count = entry->count,
                                 .dtype = batch->dtype,
                                 .reduction = batch->reduction};
    finishes.push_back(plan(transfer, comm, &one));
  }
  transfer.Start(kCollectiveChannel, [finishes] {
    for (const Finish& finish : finishes) finish();
  });
}

void Broadcast(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
               const TenonCollective* collective) {
  Transfer transfer(context, comm, launch);
  const int root = collective->root;
  Require(collective->dtype == TENON_UINT8, "broadcast takes bytes.");
  Require(0 <= root && root < comm->world, "There is no rank ", root, ".");
  std::byte* data = transfer.Local(collective->out, collective->count);
  for (int peer = 0; peer < comm->world; ++peer) {
    if (comm->rank == root || peer == root) {
      transfer.Add({peer, comm->rank == root, data, collective->count});
    }
  }
  transfer.Start(kCollectiveChannel);
}

template <Channel channel>
void Exchange(TenonContext* context, TenonCommunicator* comm, const TenonLaunch* launch,
              const TenonExchange* exchange) {
  Transfer transfer(context, comm, launch);
  Require(channel == kExchangeChannel || exchange->call->may_block != 0,
          "An exchange in order lacks may_block.");
  const bool on_routes = channel == kExchangeChannel && context->settings.abi_minor >= 1;
  std::vector<std::pair<int32_t*, int>> sources;
  for (const TenonTransfer* each : std::span(exchange->transfers, exchange->count)) {
    Require(each->tag == 0, "Tags were not offered.");
    Require(each->peer != TENON_ANY_SOURCE, "Receiving from any source was not offered.");
    Require(0 <= each->peer && each->peer < comm->world && each->peer != comm->rank, "Rank ",
            comm->rank, " has no peer ", each->peer, ".");
    Require(!on_routes || comm->transport.RouteIsOpen(each->is_send != 0, each->peer),
            "A route of rank ", each->peer, " is not open yet.");
    transfer.Add(
        {each->peer, each->is_send != 0, transfer.Local(each->data, each->bytes), each->bytes});
    if (each->source != nullptr && each->is_send == 0)
      sources.emplace_back(each->source, each->peer);
  }
  transfer.Start(channel, [sources] {
    for (const auto& [source, peer] : sources) *source = peer;
  });
}

void Create(TenonContext* context, const TenonGroup* group, TenonCommunicator** comm,
            uint64_t* features) {
  context->CheckDevice(group->device);
  Require(0 <= group->rank && group->rank < group->world, "There is no rank ", group->rank, ".");
  *comm = context->communicators.Add(std::make_shared<TenonCommunicator>(*context->core, *group));
  *features = 0;
}

void OpenRoute(TenonContext* context, TenonCommunicator* comm, int32_t is_send, int32_t peer,
               void* token) {
  context->communicators.Find(comm)->transport.OpenRoute(is_send != 0, peer,
                                                         static_cast<char*>(token));
}

TenonStatus QueryRoute(TenonContext* context, TenonCommunicator* comm, int32_t is_send,
                       int32_t peer) {
  SocketTransport& transport = context->communicators.Find(comm)->transport;
  transport.ThrowIfFailed();
  return transport.RouteIsOpen(is_send != 0, peer) ? TENON_OK : TENON_PENDING;
}

// The parent only checks that all of its ranks take part, and agree on the groups.
void Split(TenonContext* context, TenonCommunicator* handle, int32_t color, const TenonGroup* group,
           TenonCommunicator** comm, uint64_t* features) {
  const auto parent = context->communicators.Find(handle);
  Require(group == nullptr || (color >= 0 && group->device == parent->device),
          "A split has a negative color, or another device than its parent.");
  std::vector<int32_t> colors(parent->world, group != nullptr ? color : -1);
  const auto bytes = [&](int rank) { return reinterpret_cast<std::byte*>(&colors[rank]); };
  std::vector<Message> messages;
  for (int peer = 0; peer < parent->world; ++peer) {
    if (peer == parent->rank) continue;
    messages.push_back({peer, true, bytes(parent->rank), sizeof(color)});
    messages.push_back({peer, false, bytes(peer), sizeof(color)});
  }
  parent->transport.AssignSequenceNumbers(kCollectiveChannel, messages);
  parent->transport.SendAndReceive(kCollectiveChannel, messages);
  if (group == nullptr) return;
  Require(std::ranges::count(colors, color) == group->world, "Color ", color, " is not that of ",
          group->world, " ranks.");
  Create(context, group, comm, features);
}

void Abort(TenonContext* context, TenonCommunicator* comm, const char* reason) {
  context->communicators.Find(comm)->transport.Fail(Error(TENON_FAILED, "aborted: ", reason));
}

void Destroy(TenonContext* context, TenonCommunicator* comm) {
  Abort(context, comm, "the communicator was destroyed");
  context->communicators.Remove(comm);
}

void Query(TenonContext* context, TenonCommunicator* comm) {
  context->communicators.Find(comm)->transport.ThrowIfFailed();
}

}  // namespace

const TenonCollectives kCollectives = {
    .size = sizeof(TenonCollectives),
    .create = Guard<Create>,
    .destroy = Guard<Destroy>,
    .abort = Guard<Abort>,
    .query = Guard<Query>,
    .all_reduce = Guard<Single<Reduce<false>>>,
    .all_gather = Guard<Single<AllGather>>,
    .reduce_scatter = Guard<Single<Reduce<true>>>,
    .broadcast = Guard<Broadcast>,
    .exchange = Guard<Exchange<kExchangeChannel>>,
};

const TenonBatches kBatches = {
    .extension = {sizeof(TenonBatches), TENON_EXT_BATCH, 1},
    .all_gather = Guard<Batch<AllGather>>,
    .reduce_scatter = Guard<Batch<Reduce<true>>>,
};

const TenonRoutes kRoutes = {
    .extension = {sizeof(TenonRoutes), TENON_EXT_ROUTES, 1},
    .open = Guard<OpenRoute>,
    .query = Guard<QueryRoute>,
    .exchange_in_order = Guard<Exchange<kCollectiveChannel>>,
};

const TenonSplits kSplits = {{sizeof(TenonSplits), TENON_EXT_SPLIT, 1}, Guard<Split>};

}  // namespace tenon::sim
