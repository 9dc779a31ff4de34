// The fused LSTM and GRU cells. The workspace holds what backward needs, side by side.
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "ops/composite/common.h"

namespace tenon {
namespace {

Tensor Plus(const Tensor& x, MaybeTensor y) { return Has(y) ? x + *y : x; }

// `count` gates side by side, each of the shape of `state`.
void CheckGates(const Tensor& gates, int64_t count, const Tensor& state) {
  TORCH_CHECK(state.dim() == 2 && state.size(1) > 0 && gates.dim() == 2 &&
                  gates.size(0) == state.size(0) && gates.size(1) == count * state.size(1),
              "A fused recurrent cell expected ", count, " gates for a state of shape ",
              state.sizes(), ", but got gates of shape ", gates.sizes(), ".");
}

Three LstmCell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& cx,
               MaybeTensor input_bias, MaybeTensor hidden_bias) {
  CheckGates(input_gates, 4, cx);
  CheckGates(hidden_gates, 4, cx);
  const auto gates =
      Plus(Plus(Wide(input_gates) + hidden_gates, input_bias), hidden_bias).chunk(4, 1);
  const Tensor in = gates[0].sigmoid(), forget = gates[1].sigmoid();
  const Tensor cell = gates[2].tanh(), out = gates[3].sigmoid();
  const Tensor cy = forget * cx + in * cell;
  const at::ScalarType dtype = input_gates.scalar_type();
  return {(out * cy.tanh()).to(dtype), cy.to(dtype), at::cat({in, forget, cell, out}, 1).to(dtype)};
}

Three LstmCellBackward(MaybeTensor grad_hy, MaybeTensor grad_cy, const Tensor& cx, const Tensor& cy,
                       const Tensor& workspace, bool has_bias) {
  if (!Has(grad_hy) && !Has(grad_cy)) return {};
  CheckGates(workspace, 4, cx);
  const auto gates = Wide(workspace).chunk(4, 1);
  const Tensor &in = gates[0], &forget = gates[1], &cell = gates[2], &out = gates[3];
  const Tensor squashed = Wide(cy).tanh();
  const Tensor grad_h = Has(grad_hy) ? Wide(*grad_hy) : at::zeros_like(squashed);
  const Tensor grad_c = Plus(at::tanh_backward(grad_h * out, squashed), grad_cy);
  const Tensor grad_gates =
      at::cat({at::sigmoid_backward(grad_c * cell, in), at::sigmoid_backward(grad_c * cx, forget),
               at::tanh_backward(grad_c * in, cell), at::sigmoid_backward(grad_h * squashed, out)},
              1);
  const at::ScalarType dtype = workspace.scalar_type();
  return {grad_gates.to(dtype), (grad_c * forget).to(dtype),
          has_bias ? grad_gates.sum(0).to(dtype) : Tensor()};
}

Two GruCell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& hx,
            MaybeTensor input_bias, MaybeTensor hidden_bias) {
  CheckGates(input_gates, 3, hx);
  CheckGates(hidden_gates, 3, hx);
  const auto x = Plus(Wide(input_gates), input_bias).chunk(3, 1);
  const auto h = Plus(Wide(hidden_gates), hidden_bias).chunk(3, 1);
  const Tensor reset = (x[0] + h[0]).sigmoid(), update = (x[1] + h[1]).sigmoid();
  const Tensor fresh = (x[2] + reset * h[2]).tanh();
  const at::ScalarType dtype = input_gates.scalar_type();
  return {(fresh + update * (hx - fresh)).to(dtype),
          at::cat({reset, update, fresh, Wide(hx), h[2]}, 1).to(dtype)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> GruCellBackward(const Tensor& grad_hy,
                                                                   const Tensor& workspace,
                                                                   bool has_bias) {
  CheckGates(workspace, 5, grad_hy);
  const auto saved = Wide(workspace).chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &fresh = saved[2];
  const Tensor &hx = saved[3], &hidden_fresh = saved[4];
  const Tensor grad = Wide(grad_hy);
  const Tensor grad_fresh = at::tanh_backward(grad - grad * update, fresh);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh * hidden_fresh, reset);
  const Tensor grad_update = at::sigmoid_backward(grad * (hx - fresh), update);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh * reset}, 1);
  const at::ScalarType dtype = workspace.scalar_type();
  return {grad_input.to(dtype), grad_hidden.to(dtype), (grad * update).to(dtype),
          has_bias ? grad_input.sum(0).to(dtype) : Tensor(),
          has_bias ? grad_hidden.sum(0).to(dtype) : Tensor()};
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_thnn_fused_lstm_cell", LstmCell);
  m.impl("_thnn_fused_lstm_cell_backward_impl", LstmCellBackward);
  m.impl("_thnn_fused_gru_cell", GruCell);
  m.impl("_thnn_fused_gru_cell_backward", GruCellBackward);
}

}  // namespace
}  // namespace tenon
