#include "drivers/host/collectives/collectives.h"

#include <memory>
#include <mutex>

#include "drivers/host/collectives/communicator.h"
#include "drivers/host/runtime/context.h"

// Shared, because a call may still be on its way out of an aborted communicator at its destroy.
struct TenonCommunicator {
  std::shared_ptr<tenon::host::Communicator> shared;
};

namespace tenon::host {
namespace {

void Close(TenonCommunicator* comm) {
  // A forked child has none of its threads, and must not speak for its parent.
  if (comm->shared->inherited()) return;
  comm->shared->Close();
  delete comm;
}

void Create(TenonContext* context, const TenonGroup* group, TenonCommunicator** comm,
            uint64_t* features) {
  *comm = new TenonCommunicator{
      std::make_shared<Communicator>(context->core, *group, context->single_copy)};
  *features = TENON_HAS_AVG | TENON_HAS_PREMUL_SUM | TENON_HAS_BITWISE | TENON_HAS_TAGS |
              TENON_HAS_ANY_SOURCE | TENON_HAS_INT16 | TENON_CHECKS_CALLS;
  const std::lock_guard lock(context->mutex);
  context->communicators.insert(*comm);
}

void Destroy(TenonContext* context, TenonCommunicator* comm) {
  {
    const std::lock_guard lock(context->mutex);
    context->communicators.erase(comm);
  }
  Close(comm);
}

void Abort(TenonContext*, TenonCommunicator* comm, const char* reason) {
  std::shared_ptr(comm->shared)->Abort(reason);
}

void Query(TenonContext*, TenonCommunicator* comm) { comm->shared->ThrowIfFailed(); }

template <Collective::Kind kind, typename Arguments = TenonCollective>
void RunCollective(TenonContext*, TenonCommunicator* comm, const TenonLaunch* launch,
                   const Arguments* arguments) {
  const std::shared_ptr communicator = comm->shared;
  communicator->Submit(*launch, Collective::Of(kind, *arguments, communicator->world()),
                       arguments->call->may_block);
}

void RunExchange(TenonContext*, TenonCommunicator* comm, const TenonLaunch* launch,
                 const TenonExchange* call) {
  std::shared_ptr(comm->shared)->Submit(*launch, *call);
}

}  // namespace

void CloseCommunicators(TenonContext* context) {
  for (TenonCommunicator* comm : context->communicators) Close(comm);
}

const TenonCollectives kCollectives = {
    .size = sizeof(TenonCollectives),
    .create = Guard<Create>,
    .destroy = Guard<Destroy>,
    .abort = Guard<Abort>,
    .query = Guard<Query>,
    .all_reduce = Guard<RunCollective<Collective::kAllReduce>>,
    .all_gather = Guard<RunCollective<Collective::kAllGather>>,
    .reduce_scatter = Guard<RunCollective<Collective::kReduceScatter>>,
    .broadcast = Guard<RunCollective<Collective::kBroadcast>>,
    .exchange = Guard<RunExchange>,
    .all_to_all = Guard<RunCollective<Collective::kAllToAll>>,
};

const TenonBatches kBatches = {
    .extension = {sizeof(TenonBatches), TENON_EXT_BATCH, 1},
    .features = TENON_BATCH_WIDENS | TENON_BATCH_PADS,
    .all_gather = Guard<RunCollective<Collective::kAllGather, TenonBatch>>,
    .reduce_scatter = Guard<RunCollective<Collective::kReduceScatter, TenonBatch>>,
};

}  // namespace tenon::host
