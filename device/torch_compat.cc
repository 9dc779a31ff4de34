#include "device/torch_compat.h"

#include <torch/csrc/autograd/engine.h>

namespace tenon {
namespace {

// Names a protected member, which the engine sets when it counts the devices.
struct EngineView : torch::autograd::Engine {
  static constexpr auto kThreadPool = &EngineView::thread_pool_shared_;
};

}  // namespace

bool AutogradHasStarted() {
  return torch::autograd::Engine::get_default_engine().*EngineView::kThreadPool != nullptr;
}

}  // namespace tenon
