#include "drivers/cuda/collectives/messages.h"

#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "drivers/cuda/collectives/communicator.h"
#include "drivers/cuda/collectives/side_kernels.h"

namespace tenon::cuda {
namespace {

// NCCL does not compare a send's length with its receive's, so the length goes first.
class Messages {
 public:
  Messages(Call& call, const Communicator& group, const TenonExchange& args)
      : call_(call), fault_(group.health->fault) {
    const size_t count = args.count;
    sent_ = reinterpret_cast<int64_t*>(call.Scratch(TENON_INT64, {2 * args.count + 1}).data);
    received_ = sent_ + count;
    spare_ = received_ + count;
    std::vector<int64_t> sending;
    for (const TenonTransfer* each : std::span(args.transfers, count)) {
      const bool sends = each->is_send != 0;
      std::vector<int64_t>& lengths = sends ? sending : expected_;
      by_route[group.RouteOf(sends, each->peer)].push_back(
          {each, (sends ? sent_ : received_) + lengths.size()});
      lengths.push_back(static_cast<int64_t>(each->bytes));
      if (each->source != nullptr) *each->source = sends ? group.rank : each->peer;
    }
    SetLengths(call, sent_, sending);
  }

  // `peer` is the rank of the route's other end in `comm`.
  void Move(Route route, int peer, ncclComm_t comm, cudaStream_t stream) const {
    for (const Message& message : by_route.at(route)) {
      const TenonTransfer& transfer = *message.transfer;
      const auto move = [&](void* data, size_t bytes) {
        transfer.is_send != 0 ? TENON_NCCL(ncclSend, data, bytes, ncclUint8, peer, comm, stream)
                              : TENON_NCCL(ncclRecv, data, bytes, ncclUint8, peer, comm, stream);
      };
      move(message.length, sizeof(int64_t));
      // An empty message moves a spare byte, so that the two sides' calls always pair up.
      transfer.bytes > 0 ? move(transfer.data->address, transfer.bytes) : move(spare_, 1);
    }
  }

  void CheckLengths() const { ExpectLengths(call_, received_, expected_, fault_); }

  struct Message {
    const TenonTransfer* transfer;
    int64_t* length;
  };
  std::map<Route, std::vector<Message>> by_route;

 private:
  Call& call_;
  Fault* const fault_;
  int64_t *sent_, *received_, *spare_;
  std::vector<int64_t> expected_;
};

void Open(TenonContext*, TenonCommunicator* handle, int32_t is_send, int32_t peer, void* token) {
  static_assert(sizeof(ncclUniqueId) <= TENON_ROUTE_TOKEN_BYTES);
  Communicator& group = *handle->shared;
  group.health->ThrowIfFailed();
  const Route route = group.RouteOf(is_send != 0, peer);
  ncclUniqueId id;
  if (is_send != 0) {
    TENON_NCCL(ncclGetUniqueId, &id);
    std::memcpy(token, &id, sizeof(id));
  }
  std::memcpy(&id, token, sizeof(id));
  group.Open(route, id);
}

TenonStatus Query(TenonContext*, TenonCommunicator* handle, int32_t is_send, int32_t peer) {
  Communicator& group = *handle->shared;
  group.health->ThrowIfFailed();
  return group.LaneOf(group.RouteOf(is_send != 0, peer)).is_open() ? TENON_OK : TENON_PENDING;
}

void ExchangeInOrder(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch,
                     const TenonExchange* args) {
  Communicator& group = *handle->shared;
  Call call(*context, *launch);
  const Messages messages(call, group, *args);
  group.collectives->Queue(*launch, MarkOf(call.stream()), [&](auto comm, auto stream) {
    for (const auto& [route, list] : messages.by_route) {
      messages.Move(route, list[0].transfer->peer, comm, stream);
    }
  });
  messages.CheckLengths();
}

}  // namespace

// Every rank queues its routes in one order, so a batch ends even if a GPU runs them in turn.
void Exchange(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch,
              const TenonExchange* args) {
  for (const TenonTransfer* each : std::span(args->transfers, args->count)) {
    if (Query(context, handle, each->is_send, each->peer) == TENON_OK) continue;
    throw Error(TENON_INVALID, "a route of rank ", each->peer, " is not open yet");
  }
  Communicator& group = *handle->shared;
  Call call(*context, *launch);
  const Messages messages(call, group, *args);
  const Mark ready = MarkOf(call.stream());
  for (const auto& entry : messages.by_route) {
    const Route route = entry.first;
    group.LaneOf(route).Queue(*launch, ready, [&](auto comm, auto stream) {
      messages.Move(route, route.first == group.rank ? 1 : 0, comm, stream);
    });
  }
  messages.CheckLengths();
}

const TenonRoutes kRoutes = {.extension = {sizeof(TenonRoutes), TENON_EXT_ROUTES, 1},
                             .open = Guard<Open>,
                             .query = Guard<Query>,
                             .exchange_in_order = Guard<ExchangeInOrder>};

}  // namespace tenon::cuda
