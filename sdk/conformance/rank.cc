#include "sdk/conformance/rank.h"

#include <utility>

namespace tenon::conformance {

Rank::Rank(Driver& driver, TenonStore& store, int32_t rank, int32_t world, int64_t timeout_ns,
           int32_t device)
    : driver(driver), rank(rank), world(world), launch(driver.NewLaunch(device)) {
  const TenonGroup group{sizeof(TenonGroup), device, rank, world, "g", timeout_ns, &store};
  joined = driver.collectives->create(driver.context, &group, &comm, &features);
}

void Rank::Leave() {
  if (comm == nullptr) return;
  Require(driver.collectives->destroy(driver.context, std::exchange(comm, nullptr)), "destroy");
}

TenonStatus Rank::Start(const Request& request, const TenonLaunch* on) {
  const TenonCall call{sizeof(TenonCall), request.name, ++sequence, request.detail, may_block};
  const TenonCollective collective{
      sizeof(TenonCollective), &call,         &request.out,      &request.in,
      request.count,           request.dtype, request.reduction, request.root,
      request.premultiplier};
  return (driver.collectives->*request.function)(driver.context, comm, on ? on : &launch,
                                                 &collective);
}

TenonStatus Rank::Start(const std::vector<Transfer>& transfers, const TenonLaunch* on) {
  std::vector<TenonTransfer> descriptors;
  std::vector<const TenonTransfer*> pointers;
  descriptors.reserve(transfers.size());
  for (const Transfer& each : transfers) {
    descriptors.push_back({sizeof(TenonTransfer), each.is_send, each.peer, each.tag, &each.data,
                           each.bytes, each.source});
    pointers.push_back(&descriptors.back());
  }
  const TenonCall call{sizeof(TenonCall), "exchange", sequence, "", may_block};
  const TenonExchange exchange{sizeof(TenonExchange), &call, pointers.data(),
                               static_cast<int32_t>(pointers.size())};
  return driver.collectives->exchange(driver.context, comm, on ? on : &launch, &exchange);
}

Request Rank::Sum(int32_t value, uint64_t count) {
  const TenonBuffer buffer = driver.Upload(launch, std::vector<int32_t>(count, value));
  return {.out = buffer, .in = buffer, .count = count, .dtype = TENON_INT32};
}

}  // namespace tenon::conformance
