// Sends and receives on NCCL: the entries of the routes extension, and `exchange`.
#ifndef TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGES_H_
#define TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGES_H_

#include "tenon/ext/routes.h"

namespace tenon::cuda {

extern const TenonRoutes kRoutes;

void Exchange(TenonContext* context, TenonCommunicator* handle, const TenonLaunch* launch,
              const TenonExchange* args);

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_COLLECTIVES_MESSAGES_H_
