#ifndef TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_

#include "tenon/driver.h"

namespace tenon::sim {

extern const TenonCollectives kCollectives;

}  // namespace tenon::sim

#endif  // TENON_DRIVERS_SIM_COLLECTIVES_COLLECTIVES_H_
