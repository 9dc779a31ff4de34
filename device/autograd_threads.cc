#include "device/autograd_threads.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <pthread.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <string>
#include <string_view>
#include <thread>
#include <utility>

namespace tenon {
namespace {

// Names protected members, which the engine sets when it counts the devices.
struct EngineView : torch::autograd::Engine {
  static constexpr auto kThreadPool = &EngineView::thread_pool_shared_;
  static constexpr auto kDeviceQueues = &EngineView::device_ready_queues_;
};

// A device's thread takes the GIL once as it starts, and names itself after that.
bool ThreadsAreStarting() {
  std::error_code error;
  const std::filesystem::directory_iterator tasks("/proc/self/task", error);
  if (error) return false;
  std::set<std::string> names;
  for (const auto& task : tasks) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name.starts_with("pt_autograd_")) names.insert(name);
  }
  const auto& engine = torch::autograd::Engine::get_default_engine();
  return names.size() < (engine.*EngineView::kDeviceQueues).size();
}

// It needs no memory and no kernel. A device's thread takes the latest node first, and a new
// thread's first view counts as the earliest, so it waits behind all that is queued.
void RunEmptyPass(c10::DeviceIndex device) {
  const c10::Device where(c10::kPrivateUse1, device);
  const at::Tensor view = at::empty({0}, where).requires_grad_().alias();
  torch::autograd::grad({view}, {view}, {at::empty({0}, where)});
}

bool RunEmptyPasses(const std::vector<c10::DeviceIndex>& devices,
                    std::chrono::steady_clock::time_point deadline) {
  std::vector<std::future<void>> passes;
  for (const c10::DeviceIndex device : devices) {
    std::packaged_task<void(c10::DeviceIndex)> pass(RunEmptyPass);
    passes.push_back(pass.get_future());
    // A new thread can be left behind, and has no Python objects for the pass to inherit.
    std::thread(std::move(pass), device).detach();
  }
  return std::ranges::all_of(passes, [&](const std::future<void>& pass) {
    return pass.wait_until(deadline) == std::future_status::ready;
  });
}

}  // namespace

uint64_t ThreadBeingServed() {
  thread_local const bool is_autograds = [] {
    char name[16] = "";
    pthread_getname_np(pthread_self(), name, sizeof(name));
    return std::string_view(name).starts_with("pt_autograd_");
  }();
  const uint64_t own = at::RecordFunction::currentThreadId();
  if (!is_autograds) return own;
  // The last one stands where the node does not tell: in a final callback, in a node that this
  // thread made by recomputing, and in a parameter's, which outlives the forward pass.
  thread_local uint64_t served = own;
  const auto node = torch::autograd::get_current_node();
  if (node && node->thread_id() != own && node->sequence_nr() != UINT64_MAX) {
    served = node->thread_id();
  }
  return served;
}

bool AutogradHasStarted() {
  return torch::autograd::Engine::get_default_engine().*EngineView::kThreadPool != nullptr;
}

void AwaitAutogradThreads(const std::vector<c10::DeviceIndex>& devices,
                          std::chrono::milliseconds limit) {
  if (!AutogradHasStarted()) return;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  // Left on, it would hand the passes to Python's compiler.
  torch::autograd::Engine::set_compiled_autograd(nullptr);
  // The first round outlasts the running nodes, and the second what they queued on any device.
  if (RunEmptyPasses(devices, deadline)) RunEmptyPasses(devices, deadline);
  // Last, because a thread that was renamed makes this take all the time that is left.
  while (ThreadsAreStarting() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace tenon
