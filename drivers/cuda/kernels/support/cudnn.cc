// cuDNN through its frontend, which knows each release's limits and faults. Convolution and
// attention share this file, because the frontend's headers take long to compile.
#include "drivers/cuda/kernels/support/cudnn.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <algorithm>
#include <bit>
#include <map>
#include <unordered_map>
#include <utility>

namespace tenon::cuda {

namespace fe = cudnn_frontend;

using PlanKey = std::vector<int64_t>;

struct Dnn {
  std::mutex mutex;  // A handle serves one thread at a time.
  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle{nullptr, cudnnDestroy};
  std::map<PlanKey, std::unique_ptr<fe::graph::Graph>> plans;  // Null: cuDNN has no engine.
};

namespace {

using Notes = std::vector<fe::NumericalNote_t>;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

constexpr size_t kMostPlans = 1024;

void CheckDnn(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) {
    throw Error(TENON_FAILED, what, ": ", cudnnGetErrorString(status));
  }
}

void CheckDnn(fe::error_t status, const char* what) {
  if (status.is_bad()) throw Error(TENON_FAILED, what, ": ", status.get_message());
}

fe::DataType_t DnnType(TenonDtype dtype) {
  if (dtype == TENON_FLOAT32) return fe::DataType_t::FLOAT;
  return dtype == TENON_FLOAT16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

// Ties a graph's nodes to the call's tensors, by their places in a list.
class Builder {
 public:
  Builder(fe::graph::Graph& graph, const std::vector<Tensor>& tensors)
      : graph(graph), tensors_(tensors) {}

  static int64_t UidOf(size_t place) { return static_cast<int64_t>(place) + 1; }

  Node In(size_t place) {
    fe::graph::Tensor_attributes node;
    return graph.tensor(Described(node, place));
  }
  void Out(const Node& node, size_t place) { Described(node->set_output(true), place); }

  fe::graph::Graph& graph;

 private:
  fe::graph::Tensor_attributes& Described(fe::graph::Tensor_attributes& node, size_t place) {
    const Tensor& tensor = tensors_[place];
    return node.set_name(drivers::Join("tensor", place))
        .set_uid(UidOf(place))
        .set_data_type(DnnType(tensor.dtype))
        .set_dim({tensor.shape.begin(), tensor.shape.end()})
        .set_stride({tensor.strides.begin(), tensor.strides.end()});
  }

  const std::vector<Tensor>& tensors_;
};

// Returns why there is no plan, or nothing.
std::optional<std::string> Plan(fe::graph::Graph& graph, cudnnHandle_t handle,
                                const Notes& unwanted) {
  fe::error_t status = graph.validate();
  if (status.is_good()) status = graph.build_operation_graph(handle);
  if (status.is_good()) {
    status = graph.create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK});
  }
  if (status.is_good()) status = graph.deselect_numeric_notes(unwanted).check_support();
  if (status.is_good()) status = graph.build_plans();
  return status.is_good() ? std::nullopt : std::optional(status.get_message());
}

// `key` holds all that `build` depends on beyond the tensors' descriptions.
bool Run(Call& call, const std::vector<Tensor>& tensors, PlanKey key, Notes unwanted,
         const std::function<void(Builder&)>& build) {
  key.push_back(call.deterministic());
  if (call.deterministic()) unwanted.push_back(fe::NumericalNote_t::NONDETERMINISTIC);
  std::unordered_map<int64_t, void*> addresses;
  for (const Tensor& tensor : tensors) {
    if (tensor.Extent() > INT32_MAX || tensor.dtype == TENON_FLOAT64) return false;
    for (int dim = 0; dim < tensor.rank(); ++dim) {
      key.insert(key.end(), {tensor.shape[dim], tensor.strides[dim]});
    }
    key.push_back(tensor.dtype);
    addresses.emplace(Builder::UidOf(addresses.size()), tensor.data);
  }
  Dnn& dnn = [&]() -> Dnn& {
    const std::lock_guard lock(call.device().mutex);
    if (!call.device().dnn) call.device().dnn = std::make_shared<Dnn>();
    return *call.device().dnn;
  }();

  const std::lock_guard lock(dnn.mutex);
  if (!dnn.handle) {
    cudnnHandle_t handle = nullptr;
    CheckDnn(cudnnCreate(&handle), "cudnnCreate");
    dnn.handle.reset(handle);
  }
  CheckDnn(cudnnSetStream(dnn.handle.get(), call.stream()), "cudnnSetStream");
  auto known = dnn.plans.find(key);
  if (known == dnn.plans.end()) {
    if (dnn.plans.size() >= kMostPlans) dnn.plans.clear();
    auto graph = std::make_unique<fe::graph::Graph>();
    graph->set_io_data_type(DnnType(tensors[0].dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    Builder builder(*graph, tensors);
    build(builder);
    if (const auto refusal = Plan(*graph, dnn.handle.get(), unwanted)) {
      call.NoteFallback("cuDNN", *refusal);
      graph = nullptr;
    }
    known = dnn.plans.emplace(std::move(key), std::move(graph)).first;
  }
  if (!known->second) return false;
  int64_t bytes = 0;
  CheckDnn(known->second->get_workspace_size(bytes), "sizing cuDNN's workspace");
  CheckDnn(known->second->execute(dnn.handle.get(), addresses, call.Workspace(bytes)),
           "running a cuDNN graph");
  return true;
}

// The first word of a key, after ConvolutionPass::Result.
enum : int64_t { kAttention = 3, kAttentionBackward };

}  // namespace

// cuDNN infers the number of groups from the channels of x and w.
bool ConvolveOnDnn(Call& call, const ConvolutionPass& pass) {
  enum { kX, kW, kY };
  PlanKey key = {pass.result, pass.x.rank(), pass.widened};
  for (const auto* list : {&pass.stride, &pass.padding, &pass.dilation}) {
    key.insert(key.end(), list->begin(), list->end());
  }
  const auto window = [&](auto attributes) {
    attributes.set_stride(pass.stride).set_padding(pass.padding).set_dilation(pass.dilation);
    return attributes.set_convolution_mode(fe::ConvolutionMode_t::CROSS_CORRELATION);
  };
  using Note = fe::NumericalNote_t;
  Notes unwanted = {Note::DOWN_CONVERT_INPUTS, Note::REDUCED_PRECISION_REDUCTION, Note::WINOGRAD,
                    Note::FFT};
  // On float32, tensor cores mean TF32.
  if (pass.x.dtype == TENON_FLOAT32 && !pass.widened) unwanted.push_back(Note::TENSOR_CORE);
  return Run(call, {pass.x, pass.w, pass.y}, key, unwanted, [&](Builder& b) {
    using namespace fe::graph;
    if (pass.result == ConvolutionPass::kY) {
      b.Out(b.graph.conv_fprop(b.In(kX), b.In(kW), window(Conv_fprop_attributes())), kY);
    } else if (pass.result == ConvolutionPass::kX) {
      b.Out(b.graph.conv_dgrad(b.In(kY), b.In(kW), window(Conv_dgrad_attributes())), kX);
    } else {
      b.Out(b.graph.conv_wgrad(b.In(kY), b.In(kX), window(Conv_wgrad_attributes())), kW);
    }
  });
}

bool AttendOnDnn(Call& call, const AttentionPass& pass) {
  enum { kQuery, kKey, kValue, kOut, kStats, kGradOut, kGradQuery, kGradKey, kGradValue };
  // cuDNN sums the query's gradient with atomics.
  if (pass.grad_out && call.deterministic()) return false;
  std::vector tensors = {pass.query, pass.key, pass.value, pass.out, pass.logsumexp};
  if (pass.grad_out) {
    tensors.insert(tensors.end(), {pass.grad_out, pass.grad_query, pass.grad_key, pass.grad_value});
  }
  const PlanKey key = {pass.grad_out ? kAttentionBackward : kAttention, pass.causal,
                       std::bit_cast<int32_t>(pass.scale)};
  // Its causal mask starts at the top left, and its statistics are the scores' log-sum-exp.
  const auto options = [&](auto attributes) {
    return attributes.set_name("attention").set_attn_scale(pass.scale).set_causal_mask(pass.causal);
  };
  return Run(call, tensors, key, {}, [&](Builder& b) {
    if (!pass.grad_out) {
      const auto results =
          b.graph.sdpa(b.In(kQuery), b.In(kKey), b.In(kValue),
                       options(fe::graph::SDPA_attributes()).set_generate_stats(true));
      b.Out(results[0], kOut);
      b.Out(results[1], kStats);
      return;
    }
    const auto grads =
        b.graph.sdpa_backward(b.In(kQuery), b.In(kKey), b.In(kValue), b.In(kOut), b.In(kGradOut),
                              b.In(kStats), options(fe::graph::SDPA_backward_attributes()));
    b.Out(grads[0], kGradQuery);
    b.Out(grads[1], kGradKey);
    b.Out(grads[2], kGradValue);
  });
}

}  // namespace tenon::cuda
