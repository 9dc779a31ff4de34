/* Named kernels that compute nothing. They note their arguments, and fill the last tensor with 42
 * by the sim driver's own kernel. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <tenon/driver.h>

static const TenonDriver* sim;
static char latest[4096];
static uint64_t latest_flags;

uint64_t LatestFlags(void) { return latest_flags; }

/* The arguments of the latest call, as Python would write them. Asking clears it. */
const char* TakeLatestCall(void) {
  static char taken[sizeof(latest)];
  memcpy(taken, latest, sizeof(latest));
  latest[0] = '\0';
  return taken;
}

static void Note(const char* format, ...) {
  const size_t used = strlen(latest);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(latest + used, sizeof(latest) - used, format, arguments);
  va_end(arguments);
}

static void NoteList(const int64_t* values, int64_t count) {
  Note("[");
  for (int64_t i = 0; i < count; ++i) Note("%" PRId64 ",", values[i]);
  Note("],");
}

static TenonStatus Probe(TenonContext* context, const TenonLaunch* launch,
                         const TenonArgument* const* arguments, int32_t count) {
  const TenonTensor* last = NULL;
  latest_flags = launch->flags;
  latest[0] = '\0';
  for (int32_t i = 0; i < count; ++i) {
    const TenonArgument* each = arguments[i];
    if (each->tensor != NULL) {
      last = each->tensor;
      Note("(%d,", last->dtype);
      NoteList(last->shape, last->rank);
      Note("),");
    } else if (each->scalar != NULL && each->scalar->dtype == TENON_INT64) {
      Note("%" PRId64 ",", each->scalar->integer);
    } else if (each->scalar != NULL) {
      Note("%f,", each->scalar->real);
    } else if (each->string != NULL) {
      Note("'%s',", each->string);
    } else if (each->integers != NULL) {
      NoteList(each->integers, each->integer_count);
    } else {
      Note("None,");
    }
  }
  if (launch->flags & TENON_LAUNCH_DETERMINISTIC) Note("'deterministic',");
  if (last == NULL || last->dtype == TENON_FLOAT64) return TENON_DECLINED;
  const TenonScalar mark = {sizeof(mark), TENON_INT64, 42, 42, 0};
  const TenonFill fill = {sizeof(fill), last, &mark, NULL};
  return sim->kernels->fill(context, launch, &fill);
}

static const char* const kSchemas[] = {
    "every_type(Tensor x, Tensor? absent, int i, float f, bool b, Scalar s, str text, int[] sizes, "
    "bool[2] flags, ScalarType dtype, float[] reals, Tensor[] list, *, Tensor(a!) out) -> "
    "Tensor(a!)",
    "two_results(Tensor(a!) a, Tensor(b!) b) -> ()",
    "aten::cat.out(Tensor[] tensors, int dim, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::fmod.Tensor_out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::cumprod.out(Tensor self, int dim, *, ScalarType? dtype, Tensor(a!) out) -> Tensor(a!)",
    "aten::aminmax.out(Tensor self, *, int? dim, Tensor(a!) min, Tensor(b!) max) -> ()",
    "aten::outer.out(Tensor self, Tensor vec2, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::exponential_(Tensor(a!) self, float lambd, *, Generator? generator) -> Tensor(a!)",
    "aten::linear.out(Tensor input, Tensor weight, Tensor? bias, *, Tensor(a!) out) -> ()",
    "aten::_foreach_erf_(Tensor(a!)[] self) -> ()",
    /* Operators that allocate their results. */
    "aten::_prelu_kernel(Tensor self, Tensor weight, Tensor(a!) result) -> ()",
    "aten::full_like(Tensor self, Scalar fill_value, *, ScalarType? dtype, Tensor(a!) result) -> "
    "()",
    "aten::eye(SymInt n, *, ScalarType? dtype, Tensor(a!) result) -> ()",
    /* Operators whose results have sizes that depend on the data. */
    "aten::nonzero.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::argwhere(Tensor self, Tensor(a!) result) -> ()",
    "aten::masked_select.out(Tensor self, Tensor mask, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::bincount(Tensor self, Tensor? weights, SymInt minlength, Tensor(a!) result) -> ()",
    "aten::repeat_interleave.Tensor(Tensor repeats, Tensor(a!) result) -> ()",
    "aten::one_hot(Tensor self, int num_classes, Tensor(a!) result) -> ()",
    "aten::index.Tensor_out(Tensor self, Tensor?[] indices, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::_unique(Tensor self, bool return_inverse, Tensor(a!) a, Tensor(b!) b) -> ()",
    "aten::_unique2(Tensor self, bool return_inverse, bool return_counts, Tensor(a!) a, "
    "Tensor(b!) b, Tensor(c!) c) -> ()",
    "aten::unique_consecutive(Tensor self, bool return_inverse, bool return_counts, int? dim, "
    "Tensor(a!) a, Tensor(b!) b, Tensor(c!) c) -> ()",
    "aten::unique_dim_consecutive(Tensor self, int dim, bool return_inverse, bool return_counts, "
    "Tensor(a!) a, Tensor(b!) b, Tensor(c!) c) -> ()",
    /* Named before its out= overload, and still tried first. */
    "aten::ceil_(Tensor(a!) self) -> Tensor(a!)",
    "aten::ceil.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)",
    /* As if torch had since gained the argument `approximate`, and lost one. */
    "aten::gelu.out(Tensor self, int former=7, *, Tensor(a!) out) -> Tensor(a!)",
    /* None of these can be used. */
    "aten::no_such_operator(Tensor(a!) self) -> ()",
    "aten::sinh.out(Tensor input, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::hypot.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)",
    "aten::copy_(Tensor(a!) self, Tensor src) -> Tensor(a!)",
    "aten::sort(Tensor self, Tensor(a!) values) -> ()",
    "aten::unique_dim(Tensor self, int dim, Tensor(a!) a, Tensor(b!) b, Tensor(c!) c) -> ()",
    "allocates(Tensor x) -> Tensor",
    "malformed(Tensor(a!) x",
};
enum { kCount = sizeof(kSchemas) / sizeof(kSchemas[0]) };

const TenonNamedKernel* const* ProbeKernels(const TenonDriver* driver) {
  static TenonNamedKernel probes[kCount];
  static const TenonNamedKernel* list[kCount + 3];
  sim = driver;
  for (int i = 0; i < kCount; ++i) {
    probes[i] = (TenonNamedKernel){sizeof(TenonNamedKernel), kSchemas[i], Probe};
    list[i] = &probes[i];
  }
  list[kCount] = sim->kernels->named[0];
  list[kCount + 1] = sim->kernels->named[1];
  return list;
}
