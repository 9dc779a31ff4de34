#include "distributed/channel/routes.h"

#include <ATen/ops/zeros.h>
#include <tenon/ext/routes.h>

#include "device/driver/errors.h"

namespace tenon {

bool Routes::Open(Transport& driver, Transport& gloo, bool is_send, int peer) {
  std::shared_ptr<Route>& route = routes_[{is_send, peer}];
  const auto begin = [&] {
    driver.OpenRoute(is_send, peer, route->token.data_ptr());
    route->begun = true;
  };
  if (!route) {
    route = std::make_shared<Route>();
    route->token = at::zeros({TENON_ROUTE_TOKEN_BYTES}, c10::kByte);
    if (is_send) begin();
    gloo.Post({{is_send, peer, kOwnTag, route->token}}, [route] { route->has_token = true; });
  }
  // Gloo also ends a message when it fails.
  if (!route->begun && route->has_token && !gloo.Failure()) begin();
  return route->open = route->open || (route->begun && driver.RouteIsOpen(is_send, peer));
}

void Routes::AddErrand(bool is_send, int peer) {
  const auto known = routes_.find({is_send, peer});
  if (known == routes_.end() || !known->second->begun) errands_.emplace(is_send, peer);
}

void Routes::RunErrands(Transport& driver, Transport& gloo) try {
  std::erase_if(errands_, [&](const End& end) {
    Open(driver, gloo, end.first, end.second);
    return routes_[end]->begun || gloo.Failure();
  });
} catch (const std::exception& error) {
  DropErrands();
  driver.Abort(MessageOf(error));
}

}  // namespace tenon
