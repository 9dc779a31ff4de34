// The RPC agent: TensorPipe's, which sees only host tensors, under one that stages the device's.
//
// It works on messages, so builtin operators, TorchScript, Python functions, RRefs and distributed
// autograd are all served alike. Futures know the worker's devices, and order streams as on CUDA.
#ifndef TENON_RPC_AGENT_H_
#define TENON_RPC_AGENT_H_

#include <c10/core/StreamGuard.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/distributed/rpc/tensorpipe_agent.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rpc/server.h"

namespace tenon {

using Options = rpc::TensorPipeRpcBackendOptions;

inline Options WithoutDevices(Options options) {
  options.deviceMaps.clear();
  options.devices.clear();
  return options;
}

class Agent final : public rpc::TensorPipeAgent {
 public:
  Agent(const c10::intrusive_ptr<c10d::Store>& store, rpc::worker_id_t rank,
        std::optional<int> world, const Options& options,
        const std::shared_ptr<const Worker>& worker)
      : TensorPipeAgent(store, worker->name, rank, world, WithoutDevices(options), {}, {},
                        std::make_unique<Server>(worker)),
        maps_(options.deviceMaps),
        worker_(worker) {}

  // Its threads must end while this class's members are still there.
  // NOLINTNEXTLINE(bugprone-exception-escape): as in the destructor of TensorPipe's agent.
  ~Agent() override { shutdown(); }

  const std::vector<c10::Device>& getDevices() const override { return worker_->devices; }

  DeviceMap getDeviceMap(const rpc::WorkerInfo& to) const override {
    const auto found = maps_.find(to.name_);
    return found != maps_.end() ? found->second : DeviceMap();
  }

  // Distributed autograd passes a map of its own, to send gradients back the way their tensors
  // came.
  FuturePtr send(const rpc::WorkerInfo& to, MessagePtr request, float timeout,
                 const DeviceMap& map) override {
    MessagePtr staged =
        Stage(*request, map.empty() ? getDeviceMap(to) : map, [&](c10::Device device) {
          return c10::str(worker_->name, " cannot send a tensor on ", device, " to ", to.name_,
                          ": its device map for ", to.name_, " does not have that device. Add it ",
                          "with set_device_map in the options, or send a CPU tensor.");
        });
    // DistributedOptimizer steps local parameters this way, and torch orders that after the
    // backward pass only on CUDA.
    if (to.id_ == workerInfo_.id_) {
      for (const c10::Stream& serving : worker_->serving) {
        Stream(serving).WaitFor(Stream::Current(serving.device_index()));
      }
    }
    auto result = c10::make_intrusive<Future>(at::AnyClassType::get(), worker_->devices);
    TensorPipeAgent::send(to, std::move(staged), timeout, {})
        ->addCallback(
            [result, worker = worker_](Future& sent) { Receive(*worker, sent, *result); });
    return result;
  }

 private:
  static void Receive(const Worker& worker, Future& sent, Future& result) {
    const c10::MultiStreamGuard guard(worker.receiving);
    MessagePtr reply;
    try {
      reply = sent.value().toCustomClass<Message>();
      Unstage(*reply, worker.devices, worker.name);
    } catch (const std::exception&) {
      return result.setError(std::current_exception());
    }
    result.markCompleted(reply, reply->getStorages());
  }

  const std::unordered_map<std::string, DeviceMap> maps_;
  const std::shared_ptr<const Worker> worker_;
};

inline std::shared_ptr<Agent> MakeAgent(const c10::intrusive_ptr<c10d::Store>& store,
                                        std::string name, rpc::worker_id_t rank,
                                        std::optional<int> world, const Options& options,
                                        std::vector<c10::Device> devices) {
  const auto worker = std::make_shared<Worker>(std::move(name), std::move(devices));
  // The agent's end waits for threads that may want the GIL.
  return {new Agent(store, rank, world, options, worker), [](Agent* agent) {
            std::optional<pybind11::gil_scoped_release> no_gil;
            if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) no_gil.emplace();
            delete agent;
          }};
}

}  // namespace tenon

#endif  // TENON_RPC_AGENT_H_
