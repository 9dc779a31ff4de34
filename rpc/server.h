// The callee's side of the RPC agent: serves requests on the worker's own streams.
#ifndef TENON_RPC_SERVER_H_
#define TENON_RPC_SERVER_H_

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/distributed/autograd/rpc_messages/propagate_gradients_req.h>
#include <torch/csrc/distributed/rpc/request_callback_impl.h>

#include <memory>
#include <utility>
#include <vector>

#include "rpc/staging.h"
#include "rpc/worker.h"

namespace tenon {

namespace autograd = torch::distributed::autograd;
namespace rpc = torch::distributed::rpc;
using Future = c10::ivalue::Future;
using FuturePtr = c10::intrusive_ptr<Future>;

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

}  // namespace tenon

#endif  // TENON_RPC_SERVER_H_
