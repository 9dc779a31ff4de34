#include "device/torch_compat.h"

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/engine.h>

#include <future>
#include <thread>
#include <utility>
#include <vector>

namespace tenon {
namespace {

// Names a protected member, which the engine sets when it counts the devices.
struct EngineView : torch::autograd::Engine {
  static constexpr auto kThreadPool = &EngineView::thread_pool_shared_;
};

// The device's thread takes one task at a time. This one needs no memory and no kernel.
void RunEmptyPass(c10::DeviceIndex device) {
  const c10::Device where(c10::kPrivateUse1, device);
  const at::Tensor leaf = at::empty({0}, where).requires_grad_();
  torch::autograd::grad({leaf}, {leaf}, {at::empty({0}, where)});
}

}  // namespace

bool AutogradHasStarted() {
  return torch::autograd::Engine::get_default_engine().*EngineView::kThreadPool != nullptr;
}

void AwaitAutogradThreads(c10::DeviceIndex devices, std::chrono::milliseconds limit) {
  if (!AutogradHasStarted()) return;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::vector<std::future<void>> passes;
  for (c10::DeviceIndex device = 0; device < devices; ++device) {
    std::packaged_task<void(c10::DeviceIndex)> pass(RunEmptyPass);
    passes.push_back(pass.get_future());
    // A new thread can be left behind, and has no Python objects for the pass to inherit.
    std::thread(std::move(pass), device).detach();
  }
  for (const auto& pass : passes) pass.wait_until(deadline);
}

}  // namespace tenon
