// Pairs receives with the sends that have arrived for them, each in its order.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_MATCHER_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_MATCHER_H_

#include <tenon/driver.h>

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>
#include <utility>

namespace tenon {

// Both types have a `peer` and a `tag`. A receive's peer may be TENON_ANY_SOURCE. Each call either
// takes the oldest match out, or keeps its argument for later.
template <typename Receive, typename Arrival>
class Matcher {
 public:
  std::optional<Arrival> Post(Receive& receive) {
    int peer = receive.peer;
    if (peer == TENON_ANY_SOURCE) {
      const auto oldest = Oldest(senders_, receive.tag, peer);
      if (oldest != senders_.end()) peer = oldest->second;
    }
    const auto found = Oldest(arrivals_, receive.tag, peer);
    if (found == arrivals_.end()) {
      const Key key = {receive.tag, peer, ++clock_};
      receives_.emplace(key, std::move(receive));
      return std::nullopt;
    }
    senders_.erase({receive.tag, TENON_ANY_SOURCE, TimeOf(*found)});
    return std::move(arrivals_.extract(found).mapped());
  }

  std::optional<Receive> Arrive(Arrival& arrival) {
    auto found = Oldest(receives_, arrival.tag, arrival.peer);
    const auto open = Oldest(receives_, arrival.tag, TENON_ANY_SOURCE), none = receives_.end();
    if (open != none && (found == none || TimeOf(*open) < TimeOf(*found))) found = open;
    if (found != none) return std::move(receives_.extract(found).mapped());
    const Key key = {arrival.tag, arrival.peer, ++clock_};
    senders_.emplace(Key{arrival.tag, TENON_ANY_SOURCE, clock_}, arrival.peer);
    arrivals_.emplace(key, std::move(arrival));
    return std::nullopt;
  }

 private:
  using Key = std::tuple<int, int, uint64_t>;  // Tag, peer and time.

  static uint64_t TimeOf(const auto& entry) { return std::get<2>(entry.first); }

  static auto Oldest(auto& entries, int tag, int peer) {
    const auto first = entries.lower_bound({tag, peer, 0});
    const bool found = first != entries.end() && first->first < Key{tag, peer, UINT64_MAX};
    return found ? first : entries.end();
  }

  std::map<Key, Receive> receives_;
  std::map<Key, Arrival> arrivals_;
  std::map<Key, int> senders_;  // The arrivals' peers, as a receive from any source sees them.
  uint64_t clock_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_MATCHER_H_
