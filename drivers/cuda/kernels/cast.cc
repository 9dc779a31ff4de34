#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/mapping.h"

namespace tenon::cuda {

void Copy(Call& call, const Tensor& out, const Tensor& in) {
  if (out.dtype == in.dtype) return CopyBits(call, out, in);
  RunMapping(call, {.op = kIdentity, .compute = Widened(in.dtype), .out = out, .in = {in}});
}

bool Cast(Call& call, const TenonCast& args) {
  const Tensor out = args.out, in = args.in;
  if (out.dtype == in.dtype || (!IsComplex(out.dtype) && !IsComplex(in.dtype))) {
    Copy(call, out, in);
  } else if (!IsComplex(in.dtype)) {
    Copy(call, out.Part(0), in);
    FillWith(call, out.Part(1), 0);
  } else if (IsComplex(out.dtype)) {
    for (const int part : {0, 1}) Copy(call, out.Part(part), in.Part(part));
  } else if (out.dtype != TENON_BOOL) {
    Copy(call, out, in.Part(0));
  } else {
    return false;
  }
  return true;
}

}  // namespace tenon::cuda
