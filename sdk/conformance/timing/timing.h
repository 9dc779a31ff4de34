// The mode that times a driver. Each row is measured as a check is run, in processes of its own,
// and its remark holds the numbers.
#ifndef TENON_SDK_CONFORMANCE_TIMING_TIMING_H_
#define TENON_SDK_CONFORMANCE_TIMING_TIMING_H_

#include "sdk/conformance/calls/workload.h"

namespace tenon::conformance {

// The model whose step is timed. workloads.cc has its depth.
inline constexpr Sizes kTraining = {4096, 2048, 32768, 1024, 64};
// The sizes of a collective's whole tensor.
inline constexpr uint64_t kCollectiveBytes[] = {4 << 10, 1 << 20, 32 << 20};

// The rows. The first is the copy within the device, which the others are compared with. The
// remarks:
//
//   copy.*        seconds, bytes moved, and the number of devices
//   latency.*     seconds
//   kernel.*      seconds at kTraining, the fraction of that work that was run, and its bytes, its
//                 FLOPs and its calls in a step; with 0 seconds and then the reason if it is not
//                 served
//   collective.*  seconds for each of kCollectiveBytes, but for those that would take too long
Checks Timings();

// Runs the rows and prints the tables. False if any failed.
bool ReportTimings(const Checks& rows, const Options& options);

}  // namespace tenon::conformance

#endif  // TENON_SDK_CONFORMANCE_TIMING_TIMING_H_
