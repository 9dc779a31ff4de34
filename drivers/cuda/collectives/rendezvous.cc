#include "drivers/cuda/collectives/rendezvous.h"

#include <cstdlib>
#include <map>
#include <string>
#include <utility>

namespace tenon::cuda {
namespace {

using drivers::Join;

struct Handshake {
  // A longer text is cut.
  void Refuse(const std::string& why) {
    if (refusal[0] == 0) why.copy(refusal, sizeof(refusal) - 1);
  }

  char refusal[512];
  cudaUUID_t gpu;
  char host[1024];  // NCCL_HOSTID. Ranks that differ in it may share a GPU, and talk by network.
  ncclUniqueId id;
};

void Publish(const TenonCore& core, TenonStore* store, const std::string& key,
             const Handshake& handshake) {
  drivers::CheckCore(core.store_set(store, key.c_str(), &handshake, sizeof(handshake)));
}

Handshake Fetch(const TenonCore& core, TenonStore* store, const std::string& key) {
  Handshake handshake{};
  size_t length = 0;
  drivers::CheckCore(core.store_get(store, key.c_str(), &handshake, sizeof(handshake), &length));
  if (length != sizeof(handshake))
    handshake.Refuse("the ranks have different versions of the driver");
  return handshake;
}

Handshake Decide(const TenonCore& core, const TenonGroup& group) {
  Handshake outcome{};
  std::map<std::pair<std::string, std::string>, int> users;
  std::string sharing;
  for (int rank = 0; rank < group.world; ++rank) {
    const Handshake handshake = Fetch(core, group.store, Join("rank/", rank));
    if (handshake.refusal[0] != 0) outcome.Refuse(Join("on rank ", rank, ", ", handshake.refusal));
    const auto [user, first] =
        users.insert({{{handshake.gpu.bytes, sizeof(handshake.gpu)}, handshake.host}, rank});
    if (first || !sharing.empty()) continue;
    sharing = Join("ranks ", user->second, " and ", rank, " use the same GPU, which NCCL refuses. ",
                   "Give each rank a GPU of its own or, for a test, an NCCL_HOSTID of its own");
  }
  outcome.Refuse(sharing);
  try {
    // An id holds a thread and a socket until it is used.
    if (outcome.refusal[0] == 0) TENON_NCCL(ncclGetUniqueId, &outcome.id);
  } catch (const Error& error) {
    outcome.Refuse(error.what());
  }
  return outcome;
}

}  // namespace

ncclUniqueId Rendezvous(TenonContext& context, const TenonGroup& group) {
  const TenonCore& core = *context.core;
  Handshake own{.gpu = context.DeviceAt(group.device).properties.uuid};
  if (const char* host = std::getenv("NCCL_HOSTID")) {
    std::string_view(host).copy(own.host, sizeof(own.host) - 1);
  }
  try {
    Nccl();
  } catch (const Error& error) {
    own.Refuse(error.what());
  }
  Publish(core, group.store, Join("rank/", group.rank), own);
  if (group.rank == 0) Publish(core, group.store, "outcome", Decide(core, group));
  const Handshake outcome = Fetch(core, group.store, "outcome");
  if (outcome.refusal[0] != 0) throw Error(TENON_DECLINED, outcome.refusal);
  return outcome.id;
}

}  // namespace tenon::cuda
