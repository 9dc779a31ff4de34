/* The driver at the path INNER, named "chip", with the operators extension. Its kernels compute on
 * the host and reach the device only by copies, so they suit any driver. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/ext/operators.h>

#define TRY(call)                        \
  do {                                   \
    const TenonStatus tried = (call);    \
    if (tried != TENON_OK) return tried; \
  } while (0)

static const TenonDriver* inner;
static const TenonCore* core;

static TenonStatus Start(const TenonCore* lent, TenonContext** context, int32_t* count) {
  core = lent;
  return inner->runtime->start(lent, context, count);
}

/* -1 unless it is contiguous float32 or int64. */
static int64_t Length(const TenonTensor* tensor) {
  int64_t count = 1;
  for (int32_t dim = tensor->rank; dim-- > 0; count *= tensor->shape[dim]) {
    if (count > 0 && tensor->shape[dim] > 1 && tensor->strides[dim] != count) return -1;
  }
  return tensor->dtype == TENON_FLOAT32 || tensor->dtype == TENON_INT64 ? count : -1;
}

/* Host memory is never freed, since a queued copy may still read it. */
static void* Room(int64_t count) { return calloc(count + 1, sizeof(int64_t)); }

static TenonStatus Send(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                        void* from, uint64_t bytes) {
  const TenonBuffer source = {.size = sizeof(source), .device = TENON_HOST_DEVICE, .address = from};
  return bytes == 0 ? TENON_OK : inner->runtime->copy(context, launch, to, &source, bytes);
}

static TenonStatus Write(TenonContext* context, const TenonLaunch* launch, const TenonTensor* to,
                         void* from) {
  return Send(context, launch, to->data, from, Length(to) * (to->dtype == TENON_INT64 ? 8 : 4));
}

/* start, start + 1, and so on. */
static TenonStatus Ramp(TenonContext* context, const TenonLaunch* launch, const TenonTensor* to,
                        int64_t start) {
  if (to->dtype != TENON_FLOAT32 || Length(to) < 0) return TENON_DECLINED;
  float* values = Room(Length(to));
  for (int64_t i = 0; i < Length(to); ++i) values[i] = (float)(start + i);
  return Write(context, launch, to, values);
}

static TenonStatus ReadFirst(const TenonOperatorCall* call, float** values) {
  const TenonTensor* x = call->arguments[0]->tensor;
  if (x->dtype != TENON_FLOAT32 || Length(x) < 0) return TENON_DECLINED;
  *values = Room(Length(x));
  return call->read(call, *values, x->data, Length(x) * sizeof(float));
}

static TenonStatus LikeFirst(const TenonShapes* s) {
  return s->result(s, 0, s->arguments[0]->tensor->dtype, s->arguments[0]->tensor->rank,
                   s->sizes[0]);
}

/* x times the number at the user pointer. */
static TenonStatus Scale(TenonContext* context, const TenonLaunch* launch,
                         const TenonOperatorCall* call) {
  float* values = NULL;
  TRY(ReadFirst(call, &values));
  for (int64_t i = 0; i < Length(call->results[0]); ++i) values[i] *= *(float*)call->user_data;
  return Write(context, launch, call->results[0], values);
}

/* Result i counts up from 100 * i. */
static TenonStatus Ramps(TenonContext* context, const TenonLaunch* launch,
                         const TenonOperatorCall* call) {
  for (int32_t i = 0; i < call->result_count; ++i) {
    if (call->results[i] != NULL) TRY(Ramp(context, launch, call->results[i], 100 * i));
  }
  return TENON_OK;
}

static TenonStatus RampInLast(TenonContext* context, const TenonLaunch* launch,
                              const TenonArgument* const* arguments, int32_t count) {
  return Ramp(context, launch, arguments[count - 1]->tensor, 0);
}

static TenonStatus Overwrite(TenonContext* context, const TenonLaunch* launch,
                             const TenonOperatorCall* call) {
  TRY(Ramp(context, launch, call->arguments[0]->tensor, 7));
  return Ramps(context, launch, call);
}

static TenonStatus Positions(TenonContext* context, const TenonLaunch* launch,
                             const TenonOperatorCall* call) {
  return Ramp(context, launch, call->results[0], call->arguments[1]->integers[1]);
}

static TenonStatus Sized(const TenonShapes* s) {
  const char* how = s->arguments[1]->string;
  const TenonSize rows = s->sizes[0][0], two = s->constant(s, 2), eight = s->constant(s, 8);
  TenonSize size = rows;
#define IS(name) (strcmp(how, name) == 0)
  if (IS("half")) size = s->compute(s, TENON_SIZE_DIVIDE, rows, two);
  if (IS("squared")) size = s->compute(s, TENON_SIZE_MULTIPLY, rows, rows);
  if (IS("capped")) size = s->compute(s, TENON_SIZE_MIN, rows, eight);
  if (IS("raised")) size = s->compute(s, TENON_SIZE_MAX, rows, eight);
  if (IS("longer")) size = s->compute(s, TENON_SIZE_ADD, rows, s->sizes[2][0]);
  if (IS("shorter")) size = s->compute(s, TENON_SIZE_SUBTRACT, rows, eight);
  if (IS("branch")) size = s->compare(s, rows, eight) > 0 ? two : rows;
  if (IS("value")) size = s->constant(s, s->value(s, rows) % 5);
  if (IS("null")) size = NULL;
  if (IS("by_zero")) size = s->compute(s, TENON_SIZE_DIVIDE, rows, s->constant(s, 0));
  if (IS("overflow")) size = s->compute(s, TENON_SIZE_MULTIPLY, rows, s->constant(s, INT64_MAX));
  if (IS("no_operation")) size = s->compute(s, 99, rows, rows);
  if (IS("peek")) s->value(s, s->compute(s, TENON_SIZE_ADD, rows, s->unknown(s)));
  if (IS("twice")) s->result(s, 0, TENON_FLOAT32, 1, &size);
  if (IS("nothing")) return TENON_OK;
  if (IS("decline")) return TENON_DECLINED;
  if (IS("fail")) return s->fail(TENON_INVALID, "rank %d is wrong", s->arguments[0]->tensor->rank);
  return s->result(s, IS("second"), IS("no_dtype") ? 0 : TENON_FLOAT32, 1, &size);
}

static TenonStatus Pieces(const TenonShapes* s) {
  for (int64_t i = 0; i < s->arguments[1]->scalar->integer; ++i) {
    const TenonSize size = s->constant(s, i);
    s->result(s, 0, TENON_FLOAT32, 1, &size);
  }
  if (s->arguments[2]->scalar->integer) s->result(s, 1, TENON_FLOAT32, 0, NULL);
  return s->result(s, 2, TENON_FLOAT32, 1, s->sizes[0]);
}

static TenonStatus AboveShapes(const TenonShapes* s) {
  const TenonSize kept = s->unknown(s);
  s->result(s, 0, TENON_FLOAT32, 1, &kept);
  s->result(s, 1, TENON_INT64, 1, &kept);
  return s->result(s, 2, TENON_INT64, 0, NULL);
}

/* The elements that exceed a threshold, their positions and their count, which goes by way of the
 * device. A third argument names a mistake to make. */
static TenonStatus Above(TenonContext* context, const TenonLaunch* launch,
                         const TenonOperatorCall* call) {
  const char* how = call->count > 2 ? call->arguments[2]->string : "";
  if (call->results[0] != NULL || call->results[1] != NULL) return TENON_FAILED;
  float* values = NULL;
  const TenonStatus status = ReadFirst(call, &values);
  if (status != TENON_OK) return IS("hides_failure") ? TENON_DECLINED : status;
  const int64_t length = Length(call->arguments[0]->tensor);
  int64_t *positions = Room(length), *count = Room(1), size = -1;
  for (int64_t i = 0; i < length; ++i) {
    if (values[i] > call->arguments[1]->scalar->real) {
      values[*count] = values[i];
      positions[(*count)++] = i;
    }
  }
  TRY(Write(context, launch, call->results[2], count));
  if (!IS("negative")) TRY(call->read(call, &size, call->results[2]->data, sizeof(size)));
  if (IS("forgets")) return TENON_OK;
  if (IS("huge")) size = INT64_C(1) << 45;
  TRY(call->allocate(call, &size, IS("too_few") ? 0 : 1));
  if (IS("again")) TRY(call->allocate(call, &size, 1));
  if (call->arguments[1]->scalar->real < -100) return TENON_DECLINED;
  TRY(Write(context, launch, call->results[0], values));
  return Write(context, launch, call->results[1], positions);
}

static TenonStatus NonzeroShapes(const TenonShapes* s) {
  const TenonSize shape[] = {s->unknown(s), s->constant(s, s->arguments[0]->tensor->rank)};
  return s->result(s, 0, TENON_INT64, 2, shape);
}

static TenonStatus Nonzero(TenonContext* context, const TenonLaunch* launch,
                           const TenonOperatorCall* call) {
  const TenonTensor* x = call->arguments[0]->tensor;
  float* values = NULL;
  TRY(ReadFirst(call, &values));
  int64_t *rows = Room(Length(x) * x->rank), count = 0;
  for (int64_t i = 0; i < Length(x); count += values[i++] != 0) {
    for (int64_t dim = x->rank, rest = i; dim-- > 0; rest /= x->shape[dim]) {
      rows[count * x->rank + dim] = rest % x->shape[dim];
    }
  }
  TRY(call->allocate(call, &count, 1));
  return Write(context, launch, call->results[0], rows);
}

static float two = 2, three = 3;
#define OPERATOR(...) (&(const TenonOperator){sizeof(TenonOperator), __VA_ARGS__})
static const TenonOperator* const kOperators[] = {
    OPERATOR("twice(Tensor x) -> Tensor", &two, LikeFirst, Scale),
    OPERATOR("chip::thrice(Tensor x) -> Tensor", &three, LikeFirst, Scale),
    OPERATOR("faked(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("unfaked(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("refaked(Tensor x) -> Tensor", &two, LikeFirst, Scale),
    OPERATOR("sized(Tensor x, str how, SymInt n=0) -> Tensor", NULL, Sized, Ramps),
    OPERATOR("pieces(Tensor x, int n, bool more) -> (Tensor[], Tensor?, Tensor)", NULL, Pieces,
             Ramps),
    OPERATOR("above(Tensor x, float least, str how='') -> (Tensor, Tensor, Tensor)", NULL,
             AboveShapes, Above),
    OPERATOR("step(Tensor(a!) state) -> Tensor", NULL, LikeFirst, Overwrite),
    OPERATOR("reset(Tensor(a!) state) -> ()", NULL, NULL, Overwrite),
    OPERATOR("noise(Tensor x, Generator? generator=None) -> Tensor", NULL, LikeFirst, Positions),
    OPERATOR("aten::nonzero(Tensor self) -> Tensor", NULL, NonzeroShapes, Nonzero),
    OPERATOR("aten::deg2rad(Tensor self) -> Tensor", &three, NULL, Scale),
    /* Libraries that the cases define before Tenon is imported, afterwards, or never. */
    OPERATOR("early::twice(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("early::native(Tensor x) -> Tensor", &two, LikeFirst, Scale),
    OPERATOR("late::twice(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("late::custom(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("late::composite(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("late::changing(Tensor x) -> Tensor", &two, LikeFirst, Scale),
    OPERATOR("late::above(Tensor x, float least) -> (Tensor, Tensor, Tensor)", NULL, AboveShapes,
             Above),
    OPERATOR("never::twice(Tensor x) -> Tensor", &two, NULL, Scale),
    /* None of these can be used. */
    OPERATOR("early::misfit(Tensor x) -> Tensor", &two, NULL, Scale),
    OPERATOR("number(Tensor x) -> int", NULL, LikeFirst, Ramps),
    OPERATOR("view(Tensor(a) x) -> Tensor(a)", NULL, LikeFirst, Ramps),
    OPERATOR("shapeless(Tensor(a!) x) -> Tensor", NULL, NULL, Ramps),
    OPERATOR("idle(Tensor x) -> Tensor", NULL, LikeFirst, NULL),
    NULL,
};

#define NAMED(schema) (&(const TenonNamedKernel){sizeof(TenonNamedKernel), schema, RampInLast})
static const TenonNamedKernel* const kNamed[] = {
    /* The extension's kernels take the places of these two. */
    NAMED("reset(Tensor(a!) state) -> ()"),
    NAMED("thrice(Tensor x, Tensor(a!) result) -> ()"),
    NAMED("late::plain(Tensor x, Tensor(a!) result) -> ()"),
    NAMED("late::plain_(Tensor(a!) x) -> ()"),
    NAMED("late::sizeless(Tensor x, Tensor(a!) result) -> ()"),
    NULL,
};

const TenonDriver* tenon_driver(void) {
  static const TenonOperators operators = {{sizeof(operators), TENON_EXT_OPERATORS, 1}, kOperators};
  static const TenonExtension* extensions[16] = {&operators.extension};
  static TenonDriver driver;
  static TenonRuntime runtime;
  static TenonKernels kernels = {.size = sizeof(kernels)};
  void* library = dlopen(getenv("INNER"), RTLD_NOW);
  void* entry = dlsym(library, "tenon_driver_latest"); /* The host driver's, with its extensions. */
  inner = ((const TenonDriver* (*)(void))(entry ? entry : dlsym(library, "tenon_driver")))();
  driver = *inner;
  runtime = *inner->runtime;
  runtime.start = Start;
  if (inner->kernels != NULL) kernels = *inner->kernels;
  kernels.named = kNamed;
  for (int i = 0; inner->extensions != NULL && inner->extensions[i] != NULL; ++i) {
    extensions[i + 1] = inner->extensions[i];
  }
  driver.name = "chip";
  driver.runtime = &runtime;
  driver.kernels = &kernels;
  driver.extensions = extensions;
  return &driver;
}
