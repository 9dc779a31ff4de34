// The RPC agent: TensorPipe's, which sees only host tensors, under one that stages the device's.
//
// It works on messages, so builtin operators, TorchScript, Python functions, RRefs and distributed
// autograd are all served alike. Futures know the worker's devices, and order streams as on CUDA.
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/distributed/autograd/rpc_messages/propagate_gradients_req.h>
#include <torch/csrc/distributed/rpc/request_callback_impl.h>
#include <torch/csrc/distributed/rpc/tensorpipe_agent.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "device/stream/stream.h"
#include "rpc/bindings.h"
#include "rpc/staging.h"

namespace tenon {
namespace {

namespace autograd = torch::distributed::autograd;
namespace rpc = torch::distributed::rpc;
using Future = c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;
using Options = rpc::TensorPipeRpcBackendOptions;

// What the agent and its callbacks share. The streams are the worker's own: the default one may be
// held up by a collective whose peer is waiting for a call to return.
struct Worker {
  Worker(std::string name, std::vector<c10::Device> devices)
      : name(std::move(name)), devices(std::move(devices)) {
    for (const c10::Device device : this->devices) {
      serving.push_back(leases.emplace_back(device.index()).stream());
      receiving.push_back(leases.emplace_back(device.index()).stream());
    }
    earlier_failures = Failures();
  }

  uint64_t Failures() const {
    uint64_t count = 0;
    for (const c10::Stream& stream : serving) count += Stream(stream).failures();
    return count;
  }

  // Any call's wait may have taken the report of another's failure, and an RRef may hold what the
  // failed work never wrote. So one failure ends the service, as a device-side assert does on CUDA.
  void FinishCalls() const {
    for (const c10::Stream& stream : serving) stream.synchronize();
    TORCH_CHECK(Failures() == earlier_failures, "Device work of an RPC call failed on ", name,
                ", so it serves no more calls: their results might be wrong. The first error ",
                "that it returned gives the cause.");
  }

  std::string name;
  std::vector<c10::Device> devices;
  std::list<StreamLease> leases;
  std::vector<c10::Stream> serving, receiving;
  uint64_t earlier_failures;
};

// Hands gradients to the node that sent their tensors, at the moment that it runs. If it had them
// any earlier, the engine would try to order them on CUDA's streams.
class LateGradients final : public torch::autograd::FunctionPreHook {
 public:
  using Tensors = std::vector<at::Tensor>;

  LateGradients(autograd::SendRpcBackward& node, Tensors gradients)
      : node_(node), gradients_(std::move(gradients)) {}

  Tensors operator()(const Tensors& inputs) override {
    for (const at::Tensor& gradient : gradients_) {
      if (gradient.is_cpu()) continue;
      const Stream stream = Stream::Current(gradient.device().index());
      if (gradient.is_sparse()) gradient._indices().record_stream(stream);
      (gradient.is_sparse() ? gradient._values() : gradient).record_stream(stream);
    }
    // With retain_graph, each backward pass adds a hook of its own.
    if (!gradients_.empty()) node_.setGrads(std::exchange(gradients_, {}));
    return inputs;
  }

 private:
  autograd::SendRpcBackward& node_;
  Tensors gradients_;
};

class Server final : public rpc::RequestCallbackImpl {
 public:
  explicit Server(std::shared_ptr<const Worker> worker) : worker_(std::move(worker)) {}

 protected:
  FuturePtr processMessage(Message& request, std::vector<c10::Stream> /*none*/) const override {
    auto reply = c10::make_intrusive<Future>(c10::getCustomClassType<MessagePtr>());
    const int64_t id = request.id();
    const c10::MultiStreamGuard guard(worker_->serving);
    DeviceMap way_back;
    try {
      way_back = Unstage(request, worker_->devices, worker_->name);
    } catch (const std::exception& error) {
      reply->markCompleted(rpc::createExceptionResponse(error, id));
      return reply;
    }
    RequestCallbackImpl::processMessage(request, worker_->serving)
        ->addCallback([reply, id, way_back, worker = worker_](Future& served) {
          reply->markCompleted(Reply(*worker, served, way_back, id));
        });
    return reply;
  }

  FuturePtr processRpcWithErrors(rpc::RpcCommandBase& command, const rpc::MessageType& type,
                                 const std::vector<c10::Stream>& streams) const override {
    if (type != rpc::BACKWARD_AUTOGRAD_REQ) {
      return RequestCallbackImpl::processRpcWithErrors(command, type, streams);
    }
    auto& request = static_cast<autograd::PropagateGradientsReq&>(command);
    const autograd::AutogradMetadata& ids = request.getAutogradMetadata();
    try {
      const auto node = autograd::DistAutogradContainer::getInstance()
                            .retrieveContext(ids.autogradContextId)
                            ->retrieveSendFunction(ids.autogradMessageId);
      node->add_pre_hook(std::make_unique<LateGradients>(*node, request.getGrads()));
    } catch (const std::exception&) {
      return asFuture(std::current_exception());
    }
    autograd::PropagateGradientsReq emptied(ids, {}, request.retainGraph());
    return RequestCallbackImpl::processRpcWithErrors(emptied, type, streams);
  }

 private:
  static MessagePtr Reply(const Worker& worker, Future& served, const DeviceMap& way_back,
                          int64_t id) {
    try {
      const MessagePtr message = served.value().toCustomClass<Message>();
      // So the caller learns of a late failure, and what it does next comes after the call's work.
      if (!IsBookkeeping(message->type())) worker.FinishCalls();
      return Stage(*message, way_back, [&](c10::Device device) {
        return c10::str(worker.name, " cannot return a tensor on ", device, ": the caller's ",
                        "device map for ", worker.name, " maps no device to it. Add one with ",
                        "set_device_map in the caller's options, or return a CPU tensor.");
      });
    } catch (const std::exception& error) {
      return rpc::createExceptionResponse(error, id);
    }
  }

  static bool IsBookkeeping(rpc::MessageType type) {
    return type == rpc::RREF_ACK || type == rpc::CLEANUP_AUTOGRAD_CONTEXT_RESP;
  }

  std::shared_ptr<const Worker> worker_;
};

Options WithoutDevices(Options options) {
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

std::shared_ptr<Agent> MakeAgent(const c10::intrusive_ptr<c10d::Store>& store, std::string name,
                                 rpc::worker_id_t rank, std::optional<int> world,
                                 const Options& options, std::vector<c10::Device> devices) {
  const auto worker = std::make_shared<Worker>(std::move(name), std::move(devices));
  // The agent's end waits for threads that may want the GIL.
  return {new Agent(store, rank, world, options, worker), [](Agent* agent) {
            std::optional<pybind11::gil_scoped_release> no_gil;
            if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) no_gil.emplace();
            delete agent;
          }};
}

}  // namespace

void BindRpc(pybind11::module_ module) {
  pybind11::module_::import("torch.distributed.rpc");
  const pybind11::class_<Agent, rpc::TensorPipeAgent, std::shared_ptr<Agent>> type(module, "Agent");
  module.def("make_agent", MakeAgent, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace tenon
