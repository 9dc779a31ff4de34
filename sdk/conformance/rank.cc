#include "sdk/conformance/rank.h"

#include <unistd.h>

#include <cstring>
#include <string>
#include <utility>

#include "sdk/extensions.h"
#include "tenon/ext/routes.h"
#include "tenon/ext/split.h"

namespace tenon::conformance {

Rank::Rank(Driver& driver, TenonStore& store, int32_t rank, int32_t world, int64_t timeout_ns,
           int32_t device)
    : driver(driver), rank(rank), world(world), launch(driver.NewLaunch(device)), store_(store) {
  const TenonGroup group{sizeof(TenonGroup), device, rank, world, "g", timeout_ns, &store};
  joined = driver.collectives->create(driver.context, &group, &comm, &features);
}

Rank::Rank(const Rank& parent, int32_t color, TenonStore& store, int32_t rank, int32_t world)
    : driver(parent.driver),
      rank(rank),
      world(world),
      launch(driver.NewLaunch(parent.launch.device)),
      store_(store) {
  const TenonGroup group{sizeof(TenonGroup), launch.device, rank, world, "s", kPatienceNs, &store};
  const auto splits = FindExtension<TenonSplits>(ExtensionsOf(driver.tables), TENON_EXT_SPLIT);
  joined = splits ? splits->split(driver.context, parent.comm, color, &group, &comm, &features)
                  : TENON_DECLINED;
}

void Rank::OpenRoutes() {
  const auto routes = FindExtension<TenonRoutes>(ExtensionsOf(driver.tables), TENON_EXT_ROUTES);
  if (!routes || (features & TENON_HAS_ANY_SOURCE) != 0) return;
  const auto for_each_route = [&](auto visit) {
    for (const int32_t is_send : {1, 0}) {
      for (int32_t step = 1; step < world; ++step) visit(is_send, (rank + step) % world);
    }
  };
  for_each_route([&](int32_t is_send, int32_t peer) {
    const std::string key =
        "route." + std::to_string(is_send != 0 ? rank * world + peer : peer * world + rank);
    char token[TENON_ROUTE_TOKEN_BYTES] = {};
    size_t length = sizeof(token);
    if (is_send == 0) {
      Require(FakeCore()->store_get(&store_, key.c_str(), token, length, &length), "the store");
    }
    Require(routes->open(driver.context, comm, is_send, peer, token), "opening a route");
    if (is_send != 0)
      Require(FakeCore()->store_set(&store_, key.c_str(), token, length), "the store");
  });
  for_each_route([&](int32_t is_send, int32_t peer) {
    TenonStatus status = TENON_OK;
    while ((status = routes->query(driver.context, comm, is_send, peer)) == TENON_PENDING)
      usleep(1000);
    Require(status, "query of a route");
  });
}

void Rank::Leave() {
  if (comm == nullptr) return;
  Require(driver.collectives->destroy(driver.context, std::exchange(comm, nullptr)), "destroy");
}

TenonStatus Rank::Start(const Request& request, const TenonLaunch* on) {
  struct {
    TenonLaunch launch;
    TenonCall call;
    TenonBuffer out, in;
    TenonCollective collective;
  } lent = {on ? *on : launch,
            {sizeof(TenonCall), request.name, ++sequence, request.detail, may_block},
            request.out,
            request.in,
            {sizeof(TenonCollective), &lent.call, &lent.out, &lent.in, request.count, request.dtype,
             request.reduction, request.root, request.premultiplier}};
  const TenonStatus status =
      (driver.collectives->*request.function)(driver.context, comm, &lent.launch, &lent.collective);
  explicit_bzero(&lent, sizeof(lent));
  return status;
}

TenonStatus Rank::Start(const std::vector<Transfer>& transfers, const TenonLaunch* on,
                        decltype(TenonCollectives::exchange) function) {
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
  if (function == nullptr) function = driver.collectives->exchange;
  return function(driver.context, comm, on ? on : &launch, &exchange);
}

Request Rank::Sum(int32_t value, uint64_t count) {
  const TenonBuffer buffer = driver.Upload(launch, std::vector<int32_t>(count, value));
  return {.out = buffer, .in = buffer, .count = count, .dtype = TENON_INT32};
}

}  // namespace tenon::conformance
