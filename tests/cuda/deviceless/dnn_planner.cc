// Has the driver's own cudnn.cc and the real cuDNN plan graphs for a GPU that is absent. That goes
// through cuDNN's heuristics and each engine's checks, and compiles the kernels of attention.
//
// Usage: dnn_planner 80|90 FILE, where the emulated cuDNN has written FILE. It prints a line for
// each graph, and fails if any has no plan.
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <string>

#include "drivers/common/error.h"
#include "drivers/cuda/kernels/support/cudnn.h"

namespace {

using tenon::cuda::DnnGraph;

int capability = 0;

// An A100 or an H100.
std::string Description() {
  const bool hopper = capability == 90;
  return tenon::drivers::Join(R"({"deviceVer": )", 10 * capability, R"(, "multiProcessorCount": )",
                              hopper ? 132 : 108, R"(, "maxSharedMemoryPerBlockOptin": )",
                              hopper ? 232448 : 166912, R"(,
      "deviceName": "absent", "cudaDeviceId": 0, "pciDeviceId": 0, "driverVer": 13000,
      "isTccDriver": 0, "supportCoopLaunch": 1, "warpSize": 32, "maxCtasPerSM": 32,
      "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64],
      "maxGridSize": [2147483647, 65535, 65535], "regsPerBlock": 65536, "maxRegistersPerSM": 65536,
      "maxSharedMemoryPerBlock": 49152, "reservedSharedMemoryPerBlock": 1024,
      "l2CacheSize": 41943040, "totalGlobalMem": 85899345920, "smClockRateKHz": 1410000,
      "memClockRateKHz": 1593000})");
}

void Print(const DnnGraph& graph) {
  std::cout << "kind " << graph.kind << ", band " << graph.before << " to " << graph.after;
  for (const int role : {DnnGraph::kQuery, DnnGraph::kKey, DnnGraph::kKeyLengths, DnnGraph::kKept,
                         DnnGraph::kBias, DnnGraph::kX, DnnGraph::kW}) {
    if (graph[role]) std::cout << ", tensor" << role;
    for (const int64_t size : graph[role].shape) std::cout << ' ' << size;
  }
}

}  // namespace

// The frontend asks the CUDA runtime for the architecture, whatever it has been told.
// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names.
#define WRAPPED(function) WRAPPED_NAME(function)
#define WRAPPED_NAME(function) __wrap_##function
extern "C" cudaError_t WRAPPED(cudaGetDevice)(int* gpu) {
  *gpu = 0;
  return cudaSuccess;
}
extern "C" cudaError_t WRAPPED(cudaGetDeviceProperties)(cudaDeviceProp* properties, int) {
  *properties = {.major = capability / 10};
  return cudaSuccess;
}
// NOLINTEND(bugprone-reserved-identifier)

int main(int count, char** arguments) try {
  if (count != 3) return 2;
  capability = std::stoi(arguments[1]);
  const auto folder = std::filesystem::absolute(arguments[0]).parent_path();
  if (dlopen((folder / "libcuda.so.1").c_str(), RTLD_NOW) == nullptr) {
    throw std::runtime_error(dlerror());
  }
  const auto planner = tenon::cuda::OpenDnn(Description());
  std::ifstream file(arguments[2]);
  int status = 0;
  for (DnnGraph graph; file.read(reinterpret_cast<char*>(&graph), sizeof(graph));) {
    Print(graph);
    try {
      const int64_t bytes = planner->Plan(graph)->WorkspaceBytes();
      std::cout << ": planned, with a workspace of " << bytes << '\n' << std::flush;
    } catch (const tenon::drivers::Error& error) {
      std::cout << ": " << error.what() << '\n';
      status = 1;
    }
  }
  return status;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
