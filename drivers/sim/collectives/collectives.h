#ifndef TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_

#include "tenon/driver.h"
#include "tenon/ext/batch.h"

namespace tenon::sim {

extern const TenonCollectives kCollectives;
extern const TenonBatches kBatches;

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
