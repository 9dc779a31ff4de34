// Opens a driver's routes (tenon/ext/routes.h) as messages first need them. Gloo carries the
// tokens.
#ifndef TENON_DISTRIBUTED_CHANNEL_ROUTES_H_
#define TENON_DISTRIBUTED_CHANNEL_ROUTES_H_

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <utility>

#include "distributed/transport/transport.h"

namespace tenon {

// Its owner locks it. Nothing here waits.
class Routes {
 public:
  // Whether the route is open. If not, this rank's end gets a step closer.
  bool Open(Transport& driver, Transport& gloo, bool is_send, int peer);

  // A peer wants this end open, although there may be no message for it yet.
  void AddErrand(bool is_send, int peer);
  bool has_errands() const { return !errands_.empty(); }
  // A failure aborts the driver's communicator.
  void RunErrands(Transport& driver, Transport& gloo);
  void DropErrands() { errands_.clear(); }

 private:
  using End = std::pair<bool, int>;  // Whether it sends, and the peer.

  struct Route {
    at::Tensor token;
    std::atomic<bool> has_token = false;
    bool begun = false, open = false;
  };

  std::map<End, std::shared_ptr<Route>> routes_;
  std::set<End> errands_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_ROUTES_H_
