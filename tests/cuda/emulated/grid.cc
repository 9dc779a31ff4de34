// The runtime's loading and launching of kernels. A block's threads are fibres, each of which runs
// until the next barrier. Blocks and threads go backwards, since a GPU promises no order.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <elf.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "tests/cuda/emulated/binary.h"
#include "tests/cuda/emulated/stream.h"

struct CUlib_st {
  EmulatedThread thread;
  const size_t* sizes;
};

namespace {

// The builtins switch stacks with no system call, which swapcontext makes. A sanitizer cannot
// follow.
#define TENON_SWITCHES_STACKS __attribute__((noinline, no_sanitize("address", "thread")))

constexpr size_t kStack = 64 << 10;

struct Fibre {
  void* place[5];
  std::unique_ptr<char[]> stack{new char[kStack]};
  bool ended;
};

struct Block {
  EmulatedThread thread;
  void** parameters;
  unsigned number, running;
  Fibre* fibre;
  void* scheduler[5];
};

thread_local Block block;
thread_local std::deque<Fibre> fibres;

[[noreturn]] void Diverged() {
  std::fputs("some threads of a block ended while others were waiting at a barrier\n", stderr);
  std::abort();
}

TENON_SWITCHES_STACKS void Jump(void** to) { __builtin_longjmp(to, 1); }

TENON_SWITCHES_STACKS void Switch(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) Jump(to);
}

TENON_SWITCHES_STACKS void Yield() { Switch(block.fibre->place, block.scheduler); }

TENON_SWITCHES_STACKS void ServeForEver() {
  while (true) {
    Yield();
    block.thread(block.parameters, block.number, block.running, Yield);
    block.fibre->ended = true;
  }
}

TENON_SWITCHES_STACKS void AddFibre() {
  block.fibre = &fibres.emplace_back();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = block.fibre->stack.get(), .ss_size = kStack};
  makecontext(&context, ServeForEver, 0);
  if (__builtin_setjmp(block.scheduler) == 0) setcontext(&context);
}

// Returns whether its threads met at a barrier.
bool RunOnFibres(unsigned threads) {
  while (fibres.size() < threads) AddFibre();
  for (bool met = false;; met = true) {
    unsigned ended = 0;
    for (block.running = threads; block.running-- > 0;) {
      block.fibre = &fibres[block.running];
      block.fibre->ended = false;
      Switch(block.scheduler, block.fibre->place);
      ended += block.fibre->ended;
    }
    if (ended == threads) return met;
    if (ended > 0) Diverged();
  }
}

// Fibres are slow, so blocks do without them once one has met no barrier.
void RunGrid(unsigned blocks, unsigned threads) {
  bool barriers = true;
  for (block.number = blocks; block.number-- > 0;) {
    if (barriers) {
      barriers = RunOnFibres(threads);
      continue;
    }
    for (unsigned i = threads; i-- > 0;) block.thread(block.parameters, block.number, i, Diverged);
  }
}

}  // namespace

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  if (std::strncmp(static_cast<const char*>(code), ELFMAG, SELFMAG) != 0) {
    return cudaErrorInvalidKernelImage;
  }
  const auto& header = *static_cast<const Elf64_Ehdr*>(code);
  std::string path = std::filesystem::temp_directory_path() / "kernel-XXXXXX";
  close(mkstemp(path.data()));
  std::ofstream(path).write(static_cast<const char*>(code),
                            header.e_shoff + size_t{header.e_shnum} * header.e_shentsize);
  void* handle = dlopen(path.c_str(), RTLD_NOW);
  unlink(path.c_str());
  if (handle == nullptr) return cudaErrorInvalidKernelImage;
  *library = new CUlib_st{reinterpret_cast<EmulatedThread>(dlsym(handle, "emulated_thread")),
                          static_cast<const size_t*>(dlsym(handle, "emulated_sizes"))};
  return cudaSuccess;
}

cudaError_t cudaLibraryUnload(cudaLibrary_t library) {
  delete library;
  return cudaSuccess;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t library, const char* name) {
  *kernel = reinterpret_cast<cudaKernel_t>(library);
  return std::strcmp(name, "tenon_main") == 0 ? cudaSuccess : cudaErrorSymbolNotFound;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** parameters,
                             size_t, cudaStream_t stream) {
  const CUlib_st& code = *static_cast<const CUlib_st*>(kernel);
  std::vector<std::string> copies;
  size_t bytes = 0;
  for (const size_t* size = code.sizes; *size != 0; bytes += *size++) {
    copies.emplace_back(static_cast<const char*>(*parameters++), *size);
  }
  if (blocks.x == 0 || blocks.x > INT32_MAX || threads.x == 0 || bytes > 4096) {
    return cudaErrorInvalidConfiguration;
  }
  const bool queued = stream->Launch([=, thread = code.thread]() mutable {
    std::vector<void*> addresses;
    addresses.reserve(copies.size());
    for (std::string& copy : copies) addresses.push_back(copy.data());
    block.thread = thread;
    block.parameters = addresses.data();
    RunGrid(blocks.x, threads.x);
  });
  return queued ? cudaSuccess : cudaErrorInvalidResourceHandle;
}
