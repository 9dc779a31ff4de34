// Convolution, on cuDNN.
#include <algorithm>
#include <numeric>
#include <vector>

#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/dnn_plans.h"
#include "drivers/cuda/kernels/support/portable.h"

namespace tenon::cuda {
namespace {

using enum DnnGraph::Role;

// cuDNN wants two spatial dimensions at least.
Tensor Image(Tensor tensor) {
  if (tensor.rank() != 3) return tensor;
  tensor.shape.push_back(1);
  tensor.strides.push_back(1);
  return tensor;
}

// A vector of one value for each channel, with the sizes `shape`.
Tensor ByChannel(const Tensor& vector, const Dims& shape) {
  Dims strides(shape.size());
  strides[1] = vector.strides[0];
  return vector.As(shape, strides);
}

Dims OnlyChannels(const Tensor& image) {
  Dims shape(image.rank(), 1);
  shape[1] = image.shape[1];
  return shape;
}

// The order that all three tensors are brought to: channels last if any of these has them so. One
// with a single channel or pixel is in both orders.
Dims OrderOf(std::initializer_list<Tensor> tensors) {
  Dims order(Image(*tensors.begin()).rank());
  std::iota(order.begin(), order.end(), 0);
  const auto channels_last = [](const Tensor& each) {
    return each && each.shape[1] > 1 && each.strides[1] == 1 && !each.IsContiguous();
  };
  if (std::ranges::any_of(tensors, channels_last)) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return order;
}

// Its tensors have no addresses yet.
DnnGraph GraphOf(const Call& call, const TenonConvolution& args, DnnGraph::Kind kind,
                 TenonDtype dtype, const Dims& order) {
  const int dims = args.in->rank - 2;
  const bool permitted = (call.launch().flags & TENON_LAUNCH_TF32_CONVOLUTION) != 0;
  // TF32 holds 16-bit values exactly.
  DnnGraph graph{.kind = kind,
                 .tf32 = IsHalf(args.in->dtype) || permitted,
                 .deterministic = call.deterministic(),
                 .stride = {args.stride, args.stride + dims},
                 .padding = {args.padding, args.padding + dims},
                 .dilation = {args.dilation, args.dilation + dims}};
  if (dims == 1) {
    graph.stride.push_back(1);
    graph.padding.push_back(0);
    graph.dilation.push_back(1);
  }
  for (int role = kX; const TenonTensor* tensor : {args.in, args.weight, args.out}) {
    const Dims shape = Image(tensor).shape;
    graph[role++] = {nullptr, dtype, shape, DenseStrides(shape, order)};
  }
  return graph;
}

bool CanConvolve(const TenonConvolution& args) {
  const Tensor in = args.in, weight = args.weight;
  return (IsHalf(in.dtype) || in.dtype == TENON_FLOAT32) && weight.dtype == in.dtype &&
         args.out->dtype == in.dtype && in.count() > 0 && weight.count() > 0;
}

}  // namespace

bool Convolution(Call& call, const TenonConvolution& args) {
  if (!CanConvolve(args)) return false;
  const Tensor out = Image(args.out), bias = args.bias;
  const Dims order = OrderOf({args.out, args.in, args.weight});
  DnnGraph graph = GraphOf(call, args, DnnGraph::kConvolution, out.dtype, order);
  std::shared_ptr<DnnPlan> plan;
  // A 16-bit result must be rounded only once. The engines that can add a bias before that are slow
  // for thin groups, such as depthwise ones, which are therefore convolved in float32.
  if (bias && IsHalf(out.dtype)) {
    const Dims shape = OnlyChannels(out);
    graph[kBias] = {nullptr, bias.dtype, shape, DenseStrides(shape, order)};
    if (args.groups == 1 || graph[kW].shape[1] % 8 == 0) {
      plan = PlanOnDnn(call, graph, Attempt::kFirst);
    }
    if (!plan) graph = GraphOf(call, args, DnnGraph::kConvolution, TENON_FLOAT32, order);
  }
  if (!plan) plan = PlanOnDnn(call, graph);
  if (!plan) return false;

  const TenonDtype dtype = graph[kY].dtype;
  const bool adds = bias && !graph[kBias];
  graph[kX] = call.DenseInput(Image(args.in), dtype, order);
  graph[kW] = call.DenseInput(Image(args.weight), dtype, order);
  graph[kY] = dtype == out.dtype ? call.DenseOutput(out, dtype, order)
                                 : call.Scratch(dtype, out.shape, order);
  if (graph[kBias]) graph[kBias].data = call.DenseInput(bias, bias.dtype).data;
  RunOnDnn(call, *plan, graph);
  if (!adds) return true;
  Descriptors of;
  const TenonOperand sums{sizeof(TenonOperand), of(graph[kY])};
  const TenonOperand term{sizeof(TenonOperand), of(ByChannel(bias, out.shape))};
  RunPortable(call, &TenonKernels::elementwise,
              {.op = TENON_ADD,
               .compute = TENON_FLOAT32,
               .out = dtype == out.dtype ? sums.tensor : of(out),
               .x = &sums,
               .y = &term});
  return true;
}

bool ConvolutionBackward(Call& call, const TenonConvolution& args) {
  if (!CanConvolve(args)) return false;
  struct Pass {
    DnnGraph graph;
    std::shared_ptr<DnnPlan> plan;
  };
  const TenonDtype dtype = args.in->dtype;
  const Dims order = OrderOf({args.in, args.weight, args.grad_in, args.grad_weight});
  std::vector<Pass> passes;
  for (const auto kind : {DnnGraph::kInputGradient, DnnGraph::kWeightGradient}) {
    if ((kind == DnnGraph::kInputGradient ? args.grad_in : args.grad_weight) == nullptr) continue;
    Pass& pass = passes.emplace_back(GraphOf(call, args, kind, dtype, order));
    pass.plan = PlanOnDnn(call, pass.graph);
    if (!pass.plan) return false;
  }

  const Tensor grad = passes.empty() ? args.out : call.DenseInput(Image(args.out), dtype, order);
  for (auto& [graph, plan] : passes) {
    const bool of_input = graph.kind == DnnGraph::kInputGradient;
    graph[kY] = grad;
    graph[of_input ? kW : kX] =
        call.DenseInput(Image(of_input ? args.weight : args.in), dtype, order);
    graph[of_input ? kX : kW] =
        call.DenseOutput(Image(of_input ? args.grad_in : args.grad_weight), dtype, order);
    RunOnDnn(call, *plan, graph);
  }
  if (args.grad_bias != nullptr) Sum(call, ByChannel(args.grad_bias, OnlyChannels(grad)), grad);
  return true;
}

}  // namespace tenon::cuda
