#ifndef TENON_RPC_WORKER_H_
#define TENON_RPC_WORKER_H_

#include <list>
#include <string>
#include <utility>
#include <vector>

#include "device/stream/stream.h"

namespace tenon {

// What the agent and its callbacks share. The streams are the worker's own: the default one may be
// held up by a collective whose peer is waiting for a call to return.
struct Worker {
  Worker(std::string name, std::vector<c10::Device> devices)
      : name(std::move(name)), devices(std::move(devices)) {
    for (const c10::Device device : this->devices) {
      serving.push_back(leases.emplace_back(device.index()).stream());
      receiving.push_back(leases.emplace_back(device.index()).stream());
    }
    earlier_failures = Failures();
  }

  uint64_t Failures() const {
    uint64_t count = 0;
    for (const c10::Stream& stream : serving) count += Stream(stream).failures();
    return count;
  }

  // The calls share a stream, so a failure may be any one's, and an RRef may hold what the failed
  // work never wrote. So one failure ends the service, as a device-side assert does on CUDA.
  void FinishCalls() const {
    for (const c10::Stream& stream : serving) Stream(stream).Synchronize();
    TORCH_CHECK(Failures() == earlier_failures, "Device work of an RPC call failed on ", name,
                ", so it serves no more calls: their results might be wrong. The first error ",
                "that it returned gives the cause.");
  }

  std::string name;
  std::vector<c10::Device> devices;
  std::list<StreamLease> leases;
  std::vector<c10::Stream> serving, receiving;
  uint64_t earlier_failures;
};

}  // namespace tenon

#endif  // TENON_RPC_WORKER_H_
