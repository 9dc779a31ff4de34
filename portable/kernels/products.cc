#include "portable/kernels/products.h"

#include "portable/general/contract.h"
#include "portable/general/map.h"

namespace tenon::portable {
namespace {

// Whether a library can take it as it lies, one index of the third dimension at a time.
bool IsPlain(const View& view) {
  const Dims &shape = view.shape, &strides = view.strides;
  return view.dtype == Wide(view.dtype) && strides[4] == 1 && strides[3] >= shape[4] &&
         (shape[0] == 1 || strides[0] == strides[1] * shape[1]) && strides[1] > 0;
}

// Index `third` of a plain view, in the ABI's form.
struct Matrices {
  Matrices(const View& view, int64_t third)
      : part(view.Selected(2, view.shape[2] == 1 ? 0 : third)),
        shape{part.shape[0] * part.shape[1], part.shape[2], part.shape[3]} {}
  Matrices(const Matrices&) = delete;

  const TenonTensor* On(int32_t device) {
    buffer = {sizeof(buffer), device, part.memory, part.offset, part.data};
    tensor = {sizeof(tensor), &buffer, part.dtype, 3, shape.data(), part.strides.data() + 1};
    return &tensor;
  }

  View part;
  Dims shape;
  TenonBuffer buffer{};
  TenonTensor tensor{};
};

}  // namespace

void Steps::Add(const std::function<void(Call&)>& plan) const {
  uses_driver() ? drivers::CheckCore(Call::Run(launch_, plan)) : plan(call_);
}

View Steps::Factor(const View& view) const {
  if (!uses_driver() || IsPlain(view)) return view;
  const View dense = call_.Scratch(view.shape, Wide(view.dtype));
  Add([&](Call& call) { Compute(call, dense.dtype, dense, "x", {In("x", view)}); });
  return dense;
}

void Steps::Product(const View& out, const View& a, const View& b, double alpha,
                    const View& bias) const {
  if (!uses_driver()) return MatrixProduct(call_, out, a, b, alpha, bias);
  const View result = bias || IsPlain(out) ? out : call_.Scratch(out.shape, a.dtype);
  for (int64_t third = 0; third < out.shape[2]; ++third) {
    Matrices sums(result, third), left(a, third), right(b, third);
    const TenonTensor* to = sums.On(launch_.device);
    const TenonStatus status =
        matmul_(launch_, {sizeof(TenonMatmul), to, left.On(launch_.device),
                          right.On(launch_.device), bias ? to : nullptr, alpha, bias ? 1.0 : 0.0});
    if (status != TENON_DECLINED) {
      drivers::CheckCore(status);
      continue;
    }
    Add([&](Call& call) {
      MatrixProduct(call, sums.part, left.part, right.part, alpha, bias ? sums.part : View());
    });
  }
  if (bias || IsPlain(out)) return;
  Add([&](Call& call) { Compute(call, result.dtype, out, "x", {In("x", result)}); });
  call_.Release(result);
}

}  // namespace tenon::portable
