// Matmul in float32 and float64, by CLBlast where that is installed.
#include "drivers/common/tensor.h"
#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

using drivers::Tensor;
constexpr char kLibrary[] = "libclblast.so.1", kSgemm[] = "CLBlastSgemmStridedBatched";
constexpr int kRowMajor = 101, kPlain = 111, kTransposed = 112;
std::mutex clblast;  // It fills its tables at first use, with no lock of its own.

// How CLBlast finds a batch of matrices. `pitch` is 0 if it cannot.
struct Matrix {
  explicit Matrix(const Tensor& t) : buffer(Buffer(t.memory)) {
    step = t.shape[0] > 1 ? t.strides[0] : 1;  // CLBlast refuses a 0 even where it is not used.
    first = t.offset / drivers::ElementSize(t.dtype);
    if (first + t.Extent() > INT32_MAX) return;  // CLBlast's indices have 32 bits.
    form = t.shape[2] == 1 || t.strides[2] == 1 ? kPlain : kTransposed;
    const Tensor rows = form == kPlain ? t : t.Transposed(1, 2);
    const int64_t width = rows.shape[2], stride = rows.shape[1] > 1 ? rows.strides[1] : width;
    if (stride >= width && (form == kPlain || width == 1 || rows.strides[2] == 1)) pitch = stride;
  }

  cl_mem buffer;
  size_t step = 0, first = 0, pitch = 0;
  int form = kPlain;
};

template <typename Real>
TenonStatus Multiply(TenonContext* context, const TenonLaunch* launch, const TenonMatmul& call,
                     const char* name) {
  static const auto gemm = reinterpret_cast<int (*)(
      int, int, int, size_t, size_t, size_t, Real, cl_mem, size_t, size_t, size_t, cl_mem, size_t,
      size_t, size_t, Real, cl_mem, size_t, size_t, size_t, size_t, cl_command_queue*, cl_event*)>(
      Symbol(kLibrary, name));
  const Tensor out = call.out, bias = call.beta != 0 ? call.bias : nullptr;
  const Matrix a(call.a), b(call.b), c(out);
  if (a.pitch == 0 || b.pitch == 0 || c.pitch == 0 || c.form != kPlain) return TENON_DECLINED;
  // CLBlast adds only to `out`. A bias that repeats a dense run gets there by copies that double.
  const bool spreads = bias && (bias.memory != out.memory || bias.offset != out.offset);
  const size_t run = bias.Extent() * sizeof(Real), total = out.count() * sizeof(Real);
  if (spreads && !out.IsContiguous()) return TENON_DECLINED;
  for (int i = 0; spreads && i < 3; ++i) {
    const int64_t stride = out.strides[i] < bias.Extent() ? out.strides[i] : 0;
    if (out.shape[i] > 1 && bias.strides[i] != stride) return TENON_DECLINED;
  }
  const auto compiling = HoldOffExit();
  Enqueue(context, launch->stream, launch->label, [&](cl_command_queue queue, cl_event* done) {
    for (size_t at = 0; spreads && at < total; at += std::max(at, run)) {
      const Tensor& from = at == 0 ? bias : out;
      CL_CALL(clEnqueueCopyBuffer, queue, Buffer(from.memory), c.buffer, from.offset,
              out.offset + at, std::min(std::max(at, run), total - at), 0, nullptr, nullptr);
    }
    const std::lock_guard lock(clblast);
    Check(
        gemm(kRowMajor, a.form, b.form, out.shape[1], out.shape[2], call.a->shape[2], call.alpha,
             a.buffer, a.first, a.pitch, a.step, b.buffer, b.first, b.pitch, b.step,
             bias ? call.beta : 0, c.buffer, c.first, c.pitch, c.step, out.shape[0], &queue, done),
        "CLBlast");
  });
  return TENON_OK;
}

TenonStatus Matmul(TenonContext* context, const TenonLaunch* launch, const TenonMatmul* call) {
  const TenonDtype dtype = call->a->dtype;
  if (dtype == TENON_FLOAT32) return Multiply<float>(context, launch, *call, kSgemm);
  if (dtype != TENON_FLOAT64 || !context->devices[launch->device].float64) return TENON_DECLINED;
  return Multiply<double>(context, launch, *call, "CLBlastDgemmStridedBatched");
}

}  // namespace

const TenonKernels* BlasKernels() {
  static const TenonKernels kernels = {.size = sizeof(TenonKernels), .matmul = Guard<Matmul>};
  const char* setting = std::getenv("TENON_OPENCL_BLAS");
  if (setting != nullptr && std::strcmp(setting, "0") == 0) return nullptr;
  return Symbol(kLibrary, kSgemm) != nullptr ? &kernels : nullptr;
}

}  // namespace tenon::opencl
