// The convolution kernel and its backward pass, in one to three dimensions.
#include "sdk/conformance/suites.h"
#include "sdk/conformance/test_case.h"

namespace tenon::conformance {
namespace {

constexpr int kSmallCases = 80;

void Convolution(bool backward, TestCase& test) {
  const TenonDtype dtype = test.AnyFloat();
  // A layer of an image model, for which a driver may have a method of its own.
  const bool usual = test.number >= kSmallCases;
  const int dims = usual ? 2 : test.Between(1, 3);
  const int64_t groups = usual ? 1 : test.Pick({1, 1, 2, 3}),
                width = dims < 3 && groups == 1 ? 8 : 2;
  const int64_t batch = backward && test.OneIn(12) ? 0 : test.Between(1, 2);
  const int64_t inputs = test.Pick<int64_t>({1, width}), outputs = test.Pick<int64_t>({1, width});
  Shape in_shape = {batch, groups * inputs}, out_shape = {batch, groups * outputs};
  Shape weight_shape = {groups * outputs, inputs}, stride, padding, dilation;
  for (int dim = 0; dim < dims && !usual; ++dim) {
    stride.push_back(test.Pick({1, 1, 2, 3}));
    padding.push_back(test.Pick({0, 1, dims < 3 ? 2 : 0}));
    dilation.push_back(test.Pick({1, 1, 2}));
    weight_shape.push_back(test.Between(1, dims < 3 ? 3 : 2));
    const int64_t reach = dilation[dim] * (weight_shape.back() - 1) + 1;
    in_shape.push_back(reach + test.Between(0, 9 / dims));
    out_shape.push_back((in_shape.back() + 2 * padding[dim] - reach) / stride[dim] + 1);
    test.Note("stride ", stride[dim], " padding ", padding[dim], " dilation ", dilation[dim]);
  }
  if (usual) {
    stride = dilation = padding = {1, 1};
    in_shape = out_shape = {1, 32, 10, 13};
    weight_shape = {32, 32, 3, 3};
    test.plain = true;
  }
  const Values values = test.Uniforms(-1, 1);
  const Tensor* in = test.In("in", in_shape, dtype, values);
  const Tensor* weight = test.In("weight", weight_shape, dtype, values);
  const Tensor* out =
      backward ? test.In("out", out_shape, dtype, values) : test.Out("out", out_shape, dtype);
  const Tensor* bias =
      backward || test.OneIn(2) ? nullptr : test.In("bias", {out_shape[1]}, dtype, values);
  const int wanted = !backward ? 0 : usual ? 7 : batch == 0 ? 6 : test.Between(1, 7);
  const Tensor* grad_in = wanted & 1 ? test.Out("grad_in", in_shape, dtype) : nullptr;
  const Tensor* grad_weight = wanted & 2 ? test.Out("grad_weight", weight_shape, dtype) : nullptr;
  const Tensor* grad_bias = wanted & 4 ? test.Out("grad_bias", {out_shape[1]}, dtype) : nullptr;
  if (!test.Run(backward ? &TenonKernels::convolution_backward : &TenonKernels::convolution,
                {0, out, in, weight, bias, stride.data(), padding.data(), dilation.data(), groups,
                 grad_in, grad_weight, grad_bias})) {
    return;
  }

  Reals outs(Count(out_shape)), ins(Count(in_shape)), weights(Count(weight_shape)),
      biases(out_shape[1]);
  const int64_t taps = Count(weight_shape) / weight_shape[0];
  for (int64_t o = 0; o < std::ssize(outs); ++o) {
    const Shape place = Coordinates(o, out_shape);
    const Real grad = backward ? out->real(o) : 0;
    outs[o] = bias ? bias->real(place[1]) : 0;
    biases[place[1]] += grad;
    for (int64_t w = place[1] * taps; w < (place[1] + 1) * taps; ++w) {
      Shape at = Coordinates(w, weight_shape);
      at[0] = place[0];
      at[1] += place[1] / (out_shape[1] / groups) * weight_shape[1];
      bool inside = true;
      for (int dim = 0; dim < dims; ++dim) {
        at[dim + 2] = place[dim + 2] * stride[dim] + at[dim + 2] * dilation[dim] - padding[dim];
        inside &= 0 <= at[dim + 2] && at[dim + 2] < in_shape[dim + 2];
      }
      if (!inside) continue;
      const int64_t i = IndexOf(at, in_shape);
      outs[o] += in->real(i) * weight->real(w);
      ins[i] += grad * weight->real(w);
      weights[w] += grad * in->real(i);
    }
  }
  const Tolerance tolerance = {Widened(dtype), 512};
  test.Expect(backward ? nullptr : out, From(outs), tolerance);
  test.Expect(grad_in, From(ins), tolerance);
  test.Expect(grad_weight, From(weights), tolerance);
  test.Expect(grad_bias, From(biases), tolerance);
}

}  // namespace

Checks ConvolutionChecks() {
  return {
      KernelCheck("kernel.convolution", kSmallCases + 2, std::bind_front(Convolution, false)),
      KernelCheck("kernel.convolution_backward", kSmallCases + 2,
                  std::bind_front(Convolution, true)),
  };
}

}  // namespace tenon::conformance
