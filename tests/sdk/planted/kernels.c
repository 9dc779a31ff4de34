/* Faults of level 2, and of the support extension, in sim. */
#include <pthread.h>
#include <tenon/ext/support.h>

#include "planted.h"

#define REAL base->kernels

/* A kernel whose statements may change the copy `a` of its arguments, or return. Where threads
 * share that copy, as they would the arguments of a cl_kernel, nothing widens the window. */
#define KERNEL(name, Type, ...)                                        \
  static TenonStatus name##_(Context c, Launch l, const Type* given) { \
    static Type shared;                                                \
    Type a = *given;                                                   \
    __VA_ARGS__;                                                       \
    if (!Is(#name "_shares_arguments")) return REAL->name(c, l, &a);   \
    shared = a;                                                        \
    return REAL->name(c, l, &shared);                                  \
  }

TenonStream* indexing_stream;
TenonEvent* indexing_event;

/* A tensor whose description may be changed. */
typedef struct {
  TenonTensor tensor;
  TenonBuffer data;
  int64_t shape[TENON_MAX_RANK], strides[TENON_MAX_RANK];
} View;

static const TenonTensor* Describe(View* view, const TenonTensor* like) {
  view->tensor = *like, view->data = *like->data;
  for (int32_t dim = 0; dim < like->rank; ++dim) {
    view->shape[dim] = like->shape[dim], view->strides[dim] = like->strides[dim];
  }
  view->tensor.data = &view->data, view->tensor.shape = view->shape,
  view->tensor.strides = view->strides;
  return &view->tensor;
}

static const TenonTensor* Converted(Context c, Launch l, View* view, const TenonTensor* in,
                                    TenonDtype dtype) {
  Describe(view, in);
  int64_t count = 1;
  for (int32_t dim = in->rank; dim-- > 0; count *= view->shape[dim]) view->strides[dim] = count;
  view->tensor.dtype = dtype;
  core->scratch(l, 4 * count, &view->data);
  REAL->cast(c, l, &(TenonCast){sizeof(TenonCast), &view->tensor, in});
  return &view->tensor;
}

KERNEL(cast, TenonCast, {
  static _Thread_local View view;
  const int32_t last = a.in->rank - 1;
  if (Is("cast_ignores_a_stride") && last >= 0 && a.in->strides[last] > 1) {
    a.in = Describe(&view, a.in), view.strides[last] = 1;
  }
  if (Is("cast_takes_bool_for_a_byte") && a.out->dtype == TENON_BOOL) {
    a.out = Describe(&view, a.out), view.tensor.dtype = TENON_UINT8;
  }
  if (Is("cast_knows_one_float8") && a.out->dtype == TENON_FLOAT8_E5M2) {
    a.out = Describe(&view, a.out), view.tensor.dtype = TENON_FLOAT8_E4M3;
  }
})

static struct {
  Launch launch;
  const TenonFill* fill;
} held;

static void FillHeld(Context c) { REAL->fill(c, held.launch, held.fill); }

static void* TakeScratch(void* launch) {
  core->scratch(launch, 64, &(TenonBuffer){.size = sizeof(TenonBuffer)});
  return NULL;
}

/* Keeps the first byte of a result in scratch memory. */
static TenonStatus UseScratch(Context c, Launch l, const TenonFill* fill) {
  static _Thread_local TenonBuffer workspace;
  pthread_t helper;
  TenonStatus status = TENON_OK;
  if (!Is("scratch_has_no_size")) workspace.size = sizeof(workspace);
  if (Is("scratch_is_taken_by_a_helper")) {
    pthread_create(&helper, NULL, TakeScratch, (void*)l), pthread_join(helper, NULL);
  } else if (!Is("scratch_is_kept") || workspace.memory == NULL) {
    status = core->scratch(l, 64, &workspace);
  }
  if (status != TENON_OK) return Is("scratch_failure_is_renamed") ? TENON_FAILED : status;
  return base->runtime->copy(c, l, &workspace, fill->out->data, 1);
}

KERNEL(fill, TenonFill, {
  static _Thread_local View view;
  static _Thread_local TenonLaunch moved;
  if (Is("fill_crashes")) abort();
  if (Is("takes_promises_in_vain")) return TENON_DECLINED;
  if (Is("fill_declines_after_writing")) return REAL->fill(c, l, &a), TENON_DECLINED;
  if (Is("fill_ignores_step")) a.step = NULL;
  if (Is("fill_writes_whole_vectors") && a.out->rank == 1) {
    a.out = Describe(&view, a.out), view.shape[0] = (view.shape[0] + 3) / 4 * 4;
  }
  if (Is("fill_keeps_its_arguments"))
    return held.launch = l, held.fill = given, Defer(c, l->stream, FillHeld);
  if (Is("fill_uses_a_default_stream")) {
    moved = Elsewhere(c, l);
    REAL->fill(c, &moved, &a);
    return base->runtime->stream_wait(c, moved.stream, TENON_FOREVER);
  }
  if (Is("core_is_read_past_its_size")) core->portable_kernels();
  const TenonStatus status = UseScratch(c, l, &a);
  if (status != TENON_OK) return status;
})

KERNEL(elementwise, TenonElementwise, {
  static TenonScalar alpha;
  if (Is("elementwise_ignores_alpha")) a.alpha = NULL;
  if (Is("elementwise_shares_one_scalar") && a.op == TENON_ADD) {
    alpha = a.alpha ? *a.alpha : (TenonScalar){sizeof(alpha), TENON_FLOAT64, 0, 1, 0};
    a.alpha = &alpha;
  }
})

KERNEL(matmul, TenonMatmul, {
  static _Thread_local View narrow, wide;
  if (Is("matmul_ignores_beta")) a.beta = 1;
  if (Is("matmul_takes_either_tf32_flag") && l->flags >= TENON_LAUNCH_TF32_MATMUL &&
      a.a->dtype == TENON_FLOAT32) {
    a.a = Converted(c, l, &wide, Converted(c, l, &narrow, a.a, TENON_FLOAT16), TENON_FLOAT32);
  }
  if (Is("matmul_rounds_before_the_bias") && a.out->dtype == TENON_BFLOAT16 && a.bias &&
      a.bias != a.out && a.beta == 1) {
    const TenonOperand product = {sizeof(product), a.out, NULL},
                       bias = {sizeof(bias), a.bias, NULL};
    a.bias = NULL;
    REAL->matmul(c, l, &a);
    const TenonElementwise add = {sizeof(add), TENON_ADD, TENON_FLOAT32, a.out,
                                  &product,    &bias,     NULL,          NULL};
    return REAL->elementwise(c, l, &add);
  }
})

KERNEL(scaled_matmul, TenonScaledMatmul, {
  static _Thread_local View view;
  static _Thread_local TenonScales scales;
  if (Is("scales_ignore_the_depth")) {
    scales = *a.b_scales, a.b_scales = &scales;
    scales.values = Describe(&view, scales.values), view.strides[0] = 0;
  }
})

KERNEL(attention, TenonAttention, {
  if (Is("attention_ignores_its_size")) a.size = sizeof(a);
  if (Is("attention_ignores_the_mask")) a.mask = NULL;
  if (Is("attention_ignores_the_window")) a.window = NULL;
  if (Is("attention_ignores_sequences")) a.sequences = NULL;
  if (Is("attention_ignores_dropout")) a.dropout = NULL;
})

KERNEL(gather, TenonIndex, {
  if (Is("gather_ignores_wrap")) a.wrap = 0;
  indexing_stream = l->stream;
  if (Is("failures_come_early")) {
    if (indexing_event == NULL) base->runtime->event_create(c, 0, 0, &indexing_event);
    REAL->gather(c, l, &a);
    return base->runtime->event_record(c, indexing_event, l->stream);
  }
})

/* Half of the rows of a float32 call. */
static TenonStatus ScatterHalf(Context c, Launch l, TenonIndex a, int half) {
  View index, values;
  a.index = Describe(&index, a.index), a.values = Describe(&values, a.values);
  index.shape[0] = values.shape[0] /= 2;
  index.data.offset += half * index.shape[0] * index.strides[0] * 8;
  values.data.offset += half * values.shape[0] * values.strides[0] * 4;
  return REAL->scatter(c, l, &a);
}

KERNEL(scatter, TenonIndex, {
  static int turn;
  View longer;
  if (Is("scatter_always_overwrites")) a.accumulate = 0;
  if (Is("scatter_adds_in_any_order"))
    return turn ^= 1, ScatterHalf(c, l, a, turn), ScatterHalf(c, l, a, !turn);
  if (Is("scatter_writes_before_it_checks")) {
    TenonIndex unchecked = a;
    unchecked.table = Describe(&longer, a.table), ++longer.shape[a.dim];
    REAL->scatter(c, l, &unchecked);
  }
})

/* clang-format off */
KERNEL(reduce, TenonReduce, if (Is("norm_is_always_euclidean")) a.p = 2)
KERNEL(scan, TenonScan, if (Is("scan_takes_the_last_dim")) a.dim = a.in->rank - 1)
KERNEL(convolution, TenonConvolution, if (Is("convolution_forgets_the_bias")) a.bias = NULL)
KERNEL(convolution_backward, TenonConvolution, if (Is("convolution_forgets_grad_bias")) a.grad_bias = NULL)
KERNEL(softmax, TenonSoftmax, if (Is("softmax_ignores_logarithm")) a.logarithm = 0)
KERNEL(softmax_backward, TenonSoftmax, if (Is("softmax_backward_ignores_logarithm")) a.logarithm = 0)
KERNEL(norm, TenonNorm, if (Is("norm_has_its_own_epsilon")) a.epsilon = 1e-5)
KERNEL(norm_backward, TenonNorm,
       if (Is("norm_forgets_grad_bias")) a.grad_bias = NULL;
       if (Is("empty_input_is_skipped") && a.in->shape[0] == 0) return TENON_OK)
KERNEL(attention_backward, TenonAttention, if (Is("attention_backward_is_never_causal")) a.causal = 0)
KERNEL(loss, TenonLoss, if (Is("loss_ignores_weight")) a.weight = NULL)
KERNEL(loss_backward, TenonLoss, if (Is("loss_backward_ignores_weight")) a.weight = NULL)
KERNEL(optimizer_step, TenonOptimizerStep, if (Is("optimizer_ignores_maximize")) a.maximize = 0)
KERNEL(unscale, TenonUnscale, if (Is("unscale_takes_64_tensors") && a.count > 64) a.count = 64)
KERNEL(random, TenonRandom, if (Is("random_ignores_offset")) a.offset = 0)
/* clang-format on */

static TenonStatus TakesFill(Context c, Launch l, const TenonFill* fill) {
  /* It would learn the buffer's alignment. */
  if (Is("takes_reads_the_memory")) return *(volatile const char*)fill->out->data->memory & 0;
  return Is("takes_refuses_in_vain") || Is("fill_declines_after_writing") ? TENON_DECLINED
                                                                          : TENON_OK;
}

void PlantInKernels(TenonKernels* k) {
  static TenonKernels takes = {.size = sizeof(takes), .fill = TakesFill};
  static TenonSupport support = {{sizeof(support), TENON_EXT_SUPPORT, 1}, &takes};
  static TenonNamedKernel named;
  static const TenonNamedKernel* const list[] = {&named, NULL};
  if (Is("support_is_cut_short")) support.extension.size = sizeof(TenonExtension);
  Offer(&support.extension);
  named = *k->named[0], named.schema = "twice(Tensor x) -> Tensor";
  if (Is("named_kernel_returns_its_result")) k->named = list;
#define WRAP(name) k->name = name##_
  WRAP(cast), WRAP(fill), WRAP(elementwise), WRAP(reduce), WRAP(scan), WRAP(matmul);
  WRAP(convolution), WRAP(convolution_backward), WRAP(softmax), WRAP(softmax_backward);
  WRAP(norm), WRAP(norm_backward), WRAP(attention), WRAP(attention_backward), WRAP(gather);
  WRAP(scatter), WRAP(loss), WRAP(loss_backward), WRAP(optimizer_step), WRAP(unscale);
  WRAP(random), WRAP(scaled_matmul);
}
