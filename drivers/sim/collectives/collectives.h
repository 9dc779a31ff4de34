#ifndef TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_

#include "tenon/driver.h"
#include "tenon/ext/batch.h"
#include "tenon/ext/routes.h"
#include "tenon/ext/split.h"

namespace tenon::sim {

extern const TenonCollectives kCollectives;
extern const TenonBatches kBatches;
extern const TenonRoutes kRoutes;
extern const TenonSplits kSplits;

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
