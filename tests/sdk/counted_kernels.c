/* The sim driver, with named kernels of ABI 1.0 for operators whose sizes depend on the data. They
 * compute on the host, and count on contiguous results of just the right size. */
#include <dlfcn.h>
#include <stdlib.h>
#include <tenon/driver.h>

#define KERNEL(name)                                                        \
  static TenonStatus name(TenonContext* context, const TenonLaunch* launch, \
                          const TenonArgument* const* arguments, int32_t count)

static const TenonDriver* sim;
int32_t computed, declined; /* The calls so far. */

static int64_t Length(const TenonTensor* tensor) {
  int64_t length = 1;
  for (int32_t dim = 0; dim < tensor->rank; ++dim) length *= tensor->shape[dim];
  return length;
}

/* 0 for a dtype that these kernels lack. */
static uint64_t Width(const TenonTensor* tensor) {
  const TenonDtype dtype = tensor->dtype;
  return dtype == TENON_BOOL ? 1 : dtype == TENON_FLOAT32 ? 4 : dtype == TENON_INT64 ? 8 : 0;
}

static TenonBuffer OnHost(void* address) {
  return (TenonBuffer){
      .size = sizeof(TenonBuffer), .device = TENON_HOST_DEVICE, .address = address};
}

static void CopyAndWait(TenonContext* context, const TenonLaunch* launch, TenonBuffer to,
                        TenonBuffer from, uint64_t bytes) {
  if (sim->runtime->copy(context, launch, &to, &from, bytes) != TENON_OK ||
      sim->runtime->stream_wait(context, launch->stream, TENON_FOREVER) != TENON_OK) {
    abort();
  }
}

/* Element number `index` of the tensor, once it is broadcast to the shape of `whole`. */
static double Element(TenonContext* context, const TenonLaunch* launch, const TenonTensor* tensor,
                      const TenonTensor* whole, int64_t index) {
  TenonBuffer place = *tensor->data;
  for (int32_t dim = tensor->rank, outer = whole->rank; dim-- > 0; index /= whole->shape[outer]) {
    const int64_t coordinate = index % whole->shape[--outer] % tensor->shape[dim];
    place.offset += coordinate * tensor->strides[dim] * Width(tensor);
  }
  place.address = NULL;
  union {
    float real;
    int64_t whole;
  } value = {.whole = 0};
  CopyAndWait(context, launch, OnHost(&value), place, Width(tensor));
  return tensor->dtype == TENON_FLOAT32 ? value.real : (double)value.whole;
}

/* Frees `values`. They must be as many as the result has elements. */
static TenonStatus Finish(TenonContext* context, const TenonLaunch* launch, const TenonTensor* out,
                          double* values, int64_t length) {
  if (length != Length(out)) abort();
  void* bytes = malloc(length * Width(out));
  for (int64_t i = 0; i < length; ++i) {
    if (out->dtype == TENON_FLOAT32) ((float*)bytes)[i] = (float)values[i];
    if (out->dtype == TENON_INT64) ((int64_t*)bytes)[i] = (int64_t)values[i];
    if (out->dtype == TENON_BOOL) ((char*)bytes)[i] = (char)values[i];
  }
  CopyAndWait(context, launch, *out->data, OnHost(bytes), length * Width(out));
  free(bytes);
  free(values);
  ++computed;
  return TENON_OK;
}

KERNEL(Decline) {
  ++declined;
  return TENON_DECLINED;
}

KERNEL(Nonzero) {
  const TenonTensor* x = arguments[0]->tensor;
  if (Width(x) == 0) return TENON_DECLINED;
  double* rows = calloc(Length(x) * x->rank, sizeof(double));
  int64_t length = 0;
  for (int64_t i = 0; i < Length(x); ++i) {
    if (Element(context, launch, x, x, i) == 0) continue;
    for (int64_t dim = x->rank, rest = i; dim-- > 0; rest /= x->shape[dim]) {
      rows[length + dim] = (double)(rest % x->shape[dim]);
    }
    length += x->rank;
  }
  return Finish(context, launch, arguments[1]->tensor, rows, length);
}

KERNEL(MaskedSelect) {
  const TenonTensor *x = arguments[0]->tensor, *mask = arguments[1]->tensor;
  if (Width(x) == 0) return TENON_DECLINED;
  int64_t shape[TENON_MAX_RANK], length = 0;
  const TenonTensor whole = {.rank = x->rank > mask->rank ? x->rank : mask->rank, .shape = shape};
  for (int32_t back = 1; back <= whole.rank; ++back) {
    const int64_t size = back <= x->rank ? x->shape[x->rank - back] : 1;
    const int masks = size == 1 && back <= mask->rank;
    shape[whole.rank - back] = masks ? mask->shape[mask->rank - back] : size;
  }
  double* kept = calloc(Length(&whole), sizeof(double));
  for (int64_t i = 0; i < Length(&whole); ++i) {
    if (Element(context, launch, mask, &whole, i) == 0) continue;
    kept[length++] = Element(context, launch, x, &whole, i);
  }
  return Finish(context, launch, arguments[2]->tensor, kept, length);
}

KERNEL(Bincount) {
  const TenonTensor *x = arguments[0]->tensor, *weights = arguments[1]->tensor;
  const TenonTensor* out = arguments[3]->tensor;
  if (Width(x) == 0 || Width(out) == 0) return TENON_DECLINED;
  double* bins = calloc(Length(out), sizeof(double));
  int64_t length = arguments[2]->scalar->integer;
  for (int64_t i = 0; i < Length(x); ++i) {
    const int64_t bin = (int64_t)Element(context, launch, x, x, i);
    if (bin < 0 || bin >= Length(out)) abort();
    if (bin >= length) length = bin + 1;
    bins[bin] += weights != NULL ? Element(context, launch, weights, x, i) : 1;
  }
  return Finish(context, launch, out, bins, length);
}

#define NAMED(schema, run) (&(const TenonNamedKernel){sizeof(TenonNamedKernel), schema, run})
static const TenonNamedKernel* const kNamed[] = {
    NAMED("aten::nonzero.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)", Nonzero),
    NAMED("aten::masked_select.out(Tensor self, Tensor mask, *, Tensor(a!) out) -> Tensor(a!)",
          MaskedSelect),
    NAMED("aten::bincount(Tensor self, Tensor? weights, SymInt minlength, Tensor(a!) bins) -> ()",
          Bincount),
    /* The first release called these three, but only where the data did not matter. */
    NAMED("aten::index.Tensor_out(Tensor self, Tensor?[] indices, *, Tensor(a!) out) -> Tensor(a!)",
          Decline),
    NAMED("aten::one_hot(Tensor self, int num_classes, Tensor(a!) result) -> ()", Decline),
    NAMED("aten::repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size, "
          "Tensor(a!) result) -> ()",
          Decline),
    NAMED("library::negate(Tensor x, Tensor(a!) result) -> ()", Decline), /* It refused this. */
    NULL,
};

const TenonDriver* tenon_driver(void) {
  static TenonDriver driver;
  static TenonKernels kernels;
  sim = ((const TenonDriver* (*)(void))dlsym(dlopen(SIM_PATH, RTLD_NOW), "tenon_driver"))();
  driver = *sim;
  kernels = *sim->kernels;
  kernels.named = kNamed;
  driver.kernels = &kernels;
  return &driver;
}
