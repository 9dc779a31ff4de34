// Level 3, on memory that the ranks of one machine share.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVES_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVES_H_

#include "tenon/driver.h"
#include "tenon/ext/batch.h"

namespace tenon::host {

extern const TenonCollectives kCollectives;
extern const TenonBatches kBatches;

// Leaves the groups that are still open when the driver stops.
void CloseCommunicators(TenonContext* context);

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_COLLECTIVES_H_
