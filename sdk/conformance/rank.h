// One rank of a group, for level 3. Ranks may be threads or processes.
#ifndef TENON_SDK_CONFORMANCE_RANK_H_
#define TENON_SDK_CONFORMANCE_RANK_H_

#include <cstdint>
#include <vector>

#include "sdk/conformance/fake_core.h"
#include "tenon/driver.h"

namespace tenon::conformance {

inline constexpr int64_t kPatienceNs = 20'000'000'000;

struct Request {
  TenonCollectiveFunction TenonCollectives::* function = &TenonCollectives::all_reduce;
  TenonBuffer out, in;
  uint64_t count = 0;
  TenonDtype dtype = TENON_UINT8;
  int32_t reduction = TENON_SUM, root = 0;
  double premultiplier = 1;
  const char *name = "all_reduce", *detail = "";
};

struct Transfer {
  bool is_send;
  int32_t peer, tag;
  TenonBuffer data;
  uint64_t bytes;
  int32_t* source = nullptr;
};

class Rank {
 public:
  // Joins the group, and leaves the outcome in `joined`.
  Rank(Driver& driver, TenonStore& store, int32_t rank, int32_t world,
       int64_t timeout_ns = kPatienceNs, int32_t device = 0);
  // The same, by a split of `parent` (tenon/ext/split.h).
  Rank(const Rank& parent, int32_t color, TenonStore& store, int32_t rank, int32_t world);
  ~Rank() { Leave(); }  // NOLINT(bugprone-exception-escape): as ~Driver.

  void Leave();
  // Called on every rank, before exchanges. If the driver has routes, it waits until all are open.
  void OpenRoutes();
  // These make the call on `on`, by default the rank's own stream, and do not wait for it.
  TenonStatus Start(const Request& request, const TenonLaunch* on = nullptr);
  // `function` is by default the driver's `exchange`.
  TenonStatus Start(const std::vector<Transfer>& transfers, const TenonLaunch* on = nullptr,
                    decltype(TenonCollectives::exchange) function = nullptr);
  // Start, and then a wait for the rank's own stream.
  template <typename Work = std::vector<Transfer>>
  TenonStatus Run(const Work& work) {
    const TenonStatus status = Start(work);
    return status != TENON_OK ? status : driver.Wait(launch);
  }
  // An in-place sum of `count` int32 values, each `value`.
  Request Sum(int32_t value, uint64_t count = 4);
  int32_t FirstOf(const TenonBuffer& buffer) {
    return driver.Download<int32_t>(launch, buffer, 1)[0];
  }

  Driver& driver;
  const int32_t rank, world;
  const TenonLaunch launch;
  TenonStatus joined;
  TenonCommunicator* comm = nullptr;
  uint64_t features = 0, sequence = 0;
  bool may_block = true;

 private:
  TenonStore& store_;
};

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_RANK_H_
