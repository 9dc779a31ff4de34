#include "sdk/conformance/rank.h"

#include <unistd.h>

#include <string>
#include <utility>

#include "sdk/conformance/loan.h"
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
  Loan loan;
  const TenonCall call{sizeof(TenonCall), loan.Text(request.name), ++sequence,
                       loan.Text(request.detail), may_block};
  const TenonCollective collective{sizeof(TenonCollective), loan.Of(call), loan.Of(request.out),
                                   loan.Of(request.in),     request.count, request.dtype,
                                   request.reduction,       request.root,  request.premultiplier};
  return (driver.collectives->*request.function)(
      driver.context, comm, loan.Launch(on ? *on : launch), loan.Of(collective));
}

TenonStatus Rank::Start(const std::vector<Transfer>& transfers, const TenonLaunch* on,
                        decltype(TenonCollectives::exchange) function) {
  Loan loan;
  std::vector<const TenonTransfer*> pointers;
  pointers.reserve(transfers.size());
  for (const Transfer& each : transfers) {
    pointers.push_back(
        loan.Of(TenonTransfer{sizeof(TenonTransfer), each.is_send, each.peer, each.tag,
                              loan.Of(each.data), each.bytes, each.source}));
  }
  const TenonCall call{sizeof(TenonCall), loan.Text("exchange"), sequence, "", may_block};
  const TenonExchange exchange{sizeof(TenonExchange), loan.Of(call),
                               loan.List(pointers.data(), pointers.size()),
                               static_cast<int32_t>(pointers.size())};
  if (function == nullptr) function = driver.collectives->exchange;
  return function(driver.context, comm, loan.Launch(on ? *on : launch), loan.Of(exchange));
}

Request Rank::Sum(int32_t value, uint64_t count) {
  const TenonBuffer buffer = driver.Upload(launch, std::vector<int32_t>(count, value));
  return {.out = buffer, .in = buffer, .count = count, .dtype = TENON_INT32};
}

}  // namespace tenon::conformance
