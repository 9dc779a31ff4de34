#ifndef TENON_TESTS_DRIVERS_RANKS_H_
#define TENON_TESTS_DRIVERS_RANKS_H_

#include <cstdint>
#include <functional>

#include "sdk/conformance/rank.h"
#include "tests/drivers/helpers.h"

namespace tenon::testing {

using conformance::kPatienceNs, conformance::Rank, conformance::Request, conformance::Transfer;

// Runs `body` on a thread for each rank of a new group.
void OnRanks(Driver& driver, int32_t world, const std::function<void(Rank&)>& body,
             int64_t timeout_ns = kPatienceNs);

}  // namespace tenon::testing

#endif  // TENON_TESTS_DRIVERS_RANKS_H_
