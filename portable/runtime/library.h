// The portable kernels' hold on the one driver that compiles them.
#ifndef TENON_PORTABLE_RUNTIME_LIBRARY_H_
#define TENON_PORTABLE_RUNTIME_LIBRARY_H_

#include <tenon/driver.h>
#include <tenon/ext/compile.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tenon::portable {

// What the core, or the conformance tool in its place, lends the kernels.
struct Host {
  const TenonCore* core;
  TenonContext* context;
  TenonRuntime runtime;
  TenonCompiler compiler;
  std::string driver;  // Its name and version.
  std::vector<TenonDeviceInfo> devices;
  std::filesystem::path cache;  // Empty: nothing is kept on disk.
  bool shows_progress;
  // The message of this thread's latest failed driver call.
  std::string (*take_failure)();
  // A clock for TakeFault. Each reading is greater than the last, and than 0.
  uint64_t (*next_ticket)();
};

// Call it once, before any kernel. What it starts lasts as long as the process.
void Start(Host host);
const Host& TheHost();

// $TENON_CACHE_DIR/kernels, by default under the user's cache. Empty for a user with no home.
std::filesystem::path DefaultCache();

struct Counts {
  int64_t launches, compiled, loaded_from_disk, failed;
  double compile_seconds;
};
Counts CountsSoFar();
// How many portable kernels the calling thread has queued. It is cheap.
int64_t& ThreadLaunches();

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_RUNTIME_LIBRARY_H_
