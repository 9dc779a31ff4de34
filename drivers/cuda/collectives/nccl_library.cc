#include "drivers/cuda/collectives/nccl_library.h"

#include <cstdlib>

#include "drivers/cuda/runtime/device.h"
#include "drivers/cuda/runtime/library.h"

namespace tenon::cuda {
namespace {

constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);
constexpr char kCure[] = ". Install NCCL 2.18 or newer, and put its folder in LD_LIBRARY_PATH";

NcclLibrary Load() {
  // Otherwise an algorithm connects at its first use, and that call waits for the peers.
  setenv("NCCL_RUNTIME_CONNECT", "0", /*overwrite=*/0);
  NcclLibrary nccl;
#define TENON_FIND(name) \
  nccl.name = reinterpret_cast<decltype(nccl.name)>(CollectiveLibrary().Find(#name));
  TENON_NCCL_FUNCTIONS(TENON_FIND)
#undef TENON_FIND
  int version = 0;
  if (nccl.ncclGetVersion(&version) != ncclSuccess || version < kOldestVersion) {
    throw Error(TENON_DECLINED, "NCCL is at version ", version / 10000, ".", version / 100 % 100,
                kCure);
  }
  return nccl;
}

}  // namespace

const NcclLibrary& Nccl() {
  static const NcclLibrary nccl = Load();
  return nccl;
}

void CheckNccl(ncclResult_t result, const char* what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Error(TENON_FAILED, what, ": ", Nccl().ncclGetErrorString(result),
              ". NCCL's last message: \"", Nccl().ncclGetLastError(nullptr),
              "\". NCCL_DEBUG=INFO shows more");
}

}  // namespace tenon::cuda
