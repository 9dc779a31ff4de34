// NCCL's non-blocking communicators, with a file for each message. It is as awkward as NCCL may be:
// a call reaches its stream only once it is polled, two ranks connect at their first message, a
// send ends only when it is received, and aborted work ends as if it had succeeded.
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "drivers/common/error.h"
#include "tests/cuda/emulated/stream.h"
#include "tests/cuda/emulated/values.h"

extern "C" {
// Set by a test: what every communicator gives as its asynchronous error.
std::atomic<ncclResult_t> emulated_nccl_error = ncclSuccess;
// For a test to read: the communicators that are alive, and all that splits have made.
std::atomic<int> emulated_nccl_alive = 0, emulated_nccl_splits = 0;
}

namespace {

using tenon::drivers::Join;

struct Message {
  std::string path;
  void* data;
  size_t bytes;
};

struct Batch {
  void Run(const std::atomic<bool>& aborted) {
    for (const Message& send : sends) {
      std::ofstream(send.path + "~").write(static_cast<const char*>(send.data), send.bytes);
      std::filesystem::rename(send.path + "~", send.path);
    }
    const auto taken = [](const Message& send) { return access(send.path.c_str(), F_OK) != 0; };
    const auto take = [](const Message& receive) {
      std::ifstream file(receive.path);
      if (!file) return false;
      file.read(static_cast<char*>(receive.data), receive.bytes);
      return unlink(receive.path.c_str()) == 0;
    };
    for (; !aborted; usleep(200)) {
      std::erase_if(receives, take);
      std::erase_if(sends, taken);
      if (!sends.empty() || !receives.empty()) continue;
      for (const auto& finish : finishes) finish();
      return;
    }
    for (const Message& send : sends) unlink(send.path.c_str());
  }

  std::vector<Message> sends, receives;
  std::vector<std::function<void()>> finishes;
  cudaStream_t stream = nullptr;
};

thread_local ncclComm_t grouped = nullptr;

}  // namespace

struct ncclComm {
  ncclComm(std::string id, int rank, int world, std::string place)
      : id(std::move(id)), rank(rank), world(world), place(std::move(place)) {
    ++emulated_nccl_alive;
    Tell("init", this->place);
    when_heard = [this] {
      std::set<std::string> places;
      for (const auto& [peer, text] : heard) places.insert(text);
      if (std::ssize(places) < this->world) error = ncclInvalidUsage;
    };
  }
  ~ncclComm() { --emulated_nccl_alive; }

  std::string Path(const std::string& kind, int from, int to) {
    return Join(id, kind, from, "-", to, ".", counts[Join(kind, from, "-", to)]++);
  }

  // The communicator stays in progress until the peer has done the same.
  void Meet(const char* own, const char* theirs, int peer, const std::string& text = "") {
    const std::string path = Path(own, rank, peer);
    std::ofstream(path + "~") << text;
    std::filesystem::rename(path + "~", path);
    awaited.emplace_back(peer, Path(theirs, peer, rank));
  }

  void Rendezvous(const char* own, const char* theirs, int peer) {
    if (peer != rank && !counts.contains(Join(own, rank, "-", peer))) Meet(own, theirs, peer);
  }

  // Every rank gets every rank's text, in `heard`.
  void Tell(const char* kind, const std::string& text) {
    heard = {{rank, text}};
    for (int peer = 0; peer < world; ++peer) {
      if (peer != rank) Meet(kind, kind, peer, text);
    }
  }

  ncclResult_t Poll() {
    std::erase_if(awaited, [&](const auto& each) {
      std::ifstream file(each.second);
      if (!file) return false;
      std::getline(file, heard[each.first]);
      return unlink(each.second.c_str()) == 0;
    });
    if (!awaited.empty()) return ncclInProgress;
    if (when_heard) std::exchange(when_heard, nullptr)();
    if (child != nullptr) {
      if (child->Poll() == ncclInProgress) return ncclInProgress;
      child->in_progress = false;
      *child_place = child.release();
    }
    return error != ncclSuccess ? error : emulated_nccl_error.load();
  }

  // Null, for a call that breaks the rules.
  Batch* Add(cudaStream_t stream) {
    if (grouped != this && (grouped != nullptr || in_progress)) return nullptr;
    grouped = this;
    batch.stream = stream;
    return &batch;
  }

  const std::string id;
  const int rank, world;
  const std::string place;  // Its host and GPU, which no other rank may have.
  bool in_progress = true;
  ncclResult_t error = ncclSuccess;
  std::vector<std::pair<int, std::string>> awaited;
  std::map<int, std::string> heard;
  std::function<void()> when_heard;
  std::unique_ptr<ncclComm> child;
  ncclComm_t* child_place = nullptr;
  int splits = 0;
  std::map<std::string, int> counts;
  Batch batch;
  std::shared_ptr<std::atomic<bool>> aborted = std::make_shared<std::atomic<bool>>(false);
};

namespace {

cudaDataType TypeOf(ncclDataType_t type) {
  static const std::map<ncclDataType_t, cudaDataType> kTypes = {
      {ncclInt8, CUDA_R_8I},     {ncclUint8, CUDA_R_8U},    {ncclInt32, CUDA_R_32I},
      {ncclInt64, CUDA_R_64I},   {ncclFloat16, CUDA_R_16F}, {ncclBfloat16, CUDA_R_16BF},
      {ncclFloat32, CUDA_R_32F}, {ncclFloat64, CUDA_R_64F}};
  return kTypes.at(type);
}

// Gives `finish` the `in` of all ranks, side by side.
ncclResult_t Gather(const void* in, size_t bytes, ncclComm_t comm, cudaStream_t stream,
                    const std::function<void(const char*)>& finish) {
  Batch* batch = comm->Add(stream);
  if (batch == nullptr) return ncclInvalidUsage;
  const char* lazy = std::getenv("NCCL_RUNTIME_CONNECT");
  const auto all = std::make_shared<std::vector<char>>(comm->world * bytes);
  for (int peer = 0; peer < comm->world; ++peer) {
    if (lazy == nullptr || *lazy != '0') comm->Rendezvous("ring", "ring", peer);
    batch->sends.push_back({comm->Path("sent", comm->rank, peer), const_cast<void*>(in), bytes});
    const std::string path =
        peer == comm->rank ? batch->sends.back().path : comm->Path("sent", peer, comm->rank);
    batch->receives.push_back({path, all->data() + peer * bytes, bytes});
  }
  batch->finishes.emplace_back([=] { finish(all->data()); });
  return ncclSuccess;
}

// Rounds at every step, and averages by multiplying first.
ncclResult_t Reduce(const void* in, size_t total, void* out, size_t first, size_t count,
                    ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Gather(
      in, total * SizeOf(TypeOf(type)), comm, stream, [=, world = comm->world](const char* all) {
        WithType(TypeOf(type), [&]<typename T>(T) {
          using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
          const auto rounded = [](Wide value) { return static_cast<Wide>(static_cast<T>(value)); };
          const Wide factor = op == ncclAvg ? rounded(Wide{1} / world) : 1;
          for (size_t i = 0; i < count; ++i) {
            Wide a = 0;
            for (int rank = 0; rank < world; ++rank) {
              const Wide b = rounded(factor * static_cast<Wide>(reinterpret_cast<const T*>(
                                                  all)[rank * total + first + i]));
              a = rounded(rank == 0        ? b
                          : op == ncclProd ? a * b
                          : op == ncclMax  ? std::max(a, b)
                          : op == ncclMin  ? std::min(a, b)
                                           : a + b);
            }
            static_cast<T*>(out)[i] = static_cast<T>(a);
          }
        });
      });
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  const char* chosen = std::getenv("EMULATED_NCCL_VERSION");
  *version = chosen != nullptr ? std::stoi(chosen) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return "emulated"; }
const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a remote process exited" : "a call broke NCCL's rules";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::string path =
      std::filesystem::temp_directory_path() / Join("nccl", std::random_device()());
  *id = {};
  return path.copy(id->internal, sizeof(*id)) < sizeof(*id) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int world, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0 || id.internal[0] == 0) return ncclInvalidArgument;
  // The emulated runtime is linked into the caller.
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  void* const library = dlopen(caller.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  const int gpu = reinterpret_cast<int (*)()>(dlsym(library, "emulated_current_gpu"))();
  dlclose(library);
  const char* host = std::getenv("NCCL_HOSTID");
  *comm = new ncclComm(id.internal, rank, world, Join(gpu, " of ", host != nullptr ? host : ""));
  return ncclInProgress;
}

// The child is handed over only when it has connected, and until then its parent is in progress.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  if (config->blocking != 0 || std::exchange(comm->in_progress, true)) return ncclInvalidArgument;
  *child = nullptr;
  comm->Tell("split", Join(color, " ", key));
  comm->when_heard = [=, id = Join(comm->id, "s", ++comm->splits, "c", color)] {
    if (color == NCCL_SPLIT_NOCOLOR) return;
    int rank = 0, world = 0;
    for (const auto& [peer, text] : comm->heard) {
      int its_color = 0, its_key = 0;
      std::istringstream(text) >> its_color >> its_key;
      world += its_color == color;
      rank += its_color == color && std::pair(its_key, peer) < std::pair(key, comm->rank);
    }
    comm->child = std::make_unique<ncclComm>(id, rank, world, comm->place);
    comm->child_place = child;
    ++emulated_nccl_splits;
  };
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = comm->Poll();
  if (*state != ncclSuccess || !std::exchange(comm->in_progress, false)) return ncclSuccess;
  Batch batch = std::exchange(comm->batch, {});
  const auto run = [batch, aborted = comm->aborted]() mutable { batch.Run(*aborted); };
  if (batch.stream != nullptr && !batch.stream->Launch(run)) *state = ncclUnhandledCudaError;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return std::exchange(comm->in_progress, true) ? ncclInvalidUsage : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->in_progress) return ncclInvalidUsage;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  *comm->aborted = true;
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return grouped == nullptr ? ncclSuccess : ncclInvalidUsage; }

ncclResult_t ncclGroupEnd() {
  if (grouped == nullptr) return ncclSuccess;
  std::exchange(grouped, nullptr)->in_progress = true;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  Batch* batch = comm->Add(stream);
  if (batch == nullptr) return ncclInvalidUsage;
  comm->Rendezvous("sender", "receiver", peer);
  batch->sends.push_back({comm->Path("sent", comm->rank, peer), const_cast<void*>(data),
                          count * SizeOf(TypeOf(type))});
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  Batch* batch = comm->Add(stream);
  if (batch == nullptr) return ncclInvalidUsage;
  comm->Rendezvous("receiver", "sender", peer);
  const std::string path =
      peer == comm->rank ? batch->sends.back().path : comm->Path("sent", peer, comm->rank);
  batch->receives.push_back({path, data, count * SizeOf(TypeOf(type))});
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Reduce(in, count, out, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Reduce(in, count * comm->world, out, count * comm->rank, count, type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(TypeOf(type)), total = bytes * comm->world;
  return Gather(in, bytes, comm, stream, [=](const char* all) { std::memcpy(out, all, total); });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * SizeOf(TypeOf(type));
  return Gather(in, bytes, comm, stream,
                [=](const char* all) { std::memcpy(out, all + root * bytes, bytes); });
}
