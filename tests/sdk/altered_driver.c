/* The sim driver at SIM_PATH, changed in the one way that ALTERATION names. */
#define _DEFAULT_SOURCE
#define TENON_ABI_MINOR TENON_ABI_LATEST_MINOR

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tenon/driver.h>
#include <tenon/ext/compile.h>
#include <tenon/ext/support.h>
#include <unistd.h>

extern const TenonNamedKernel* const* ProbeKernels(const TenonDriver* sim);

static const TenonDriver* sim;

typedef TenonContext* Context;
typedef const TenonLaunch* Launch;
typedef const TenonBuffer* Buffer;

static int Is(const char* name) {
  const char* chosen = getenv("ALTERATION");
  return chosen != NULL && strcmp(chosen, name) == 0;
}

/* ---- Faults of level 1 ---- */

static TenonStatus SkipEvent(Context c, TenonStream* s, TenonEvent* e) { return TENON_OK; }

static TenonStatus ReturnEarly(Context c, TenonEvent* e, int64_t ns) { return TENON_OK; }

static TenonStatus Hang(Context c, TenonEvent* e, int64_t ns) { return pause(); }

static TenonStatus Exit(Context c, TenonEvent* e, int64_t ns) { exit(0); }

static TenonStatus Leak(Context c, int32_t device, TenonMemory* memory) { return TENON_OK; }

static TenonStatus FailSilently(Context c, int32_t device, uint64_t bytes, TenonMemory** memory,
                                void** address) {
  if (bytes > UINT32_MAX) return TENON_OUT_OF_MEMORY;
  return sim->runtime->allocate(c, device, bytes, memory, address);
}

static TenonStatus ShareAddresses(Context c, int32_t device, uint64_t bytes, TenonMemory** memory,
                                  void** address) {
  const TenonStatus status = sim->runtime->allocate(c, device, bytes, memory, address);
  *address = (void*)((uintptr_t)1 << 40);
  return status;
}

static TenonStatus CutOffset(Context c, Launch l, Buffer to, Buffer from, uint64_t bytes) {
  TenonBuffer cut = *to;
  cut.offset = (uint32_t)cut.offset;
  return sim->runtime->copy(c, l, &cut, from, bytes);
}

static TenonStatus FillGaps(Context c, Launch l, Buffer to, uint64_t to_pitch, Buffer from,
                            uint64_t from_pitch, uint64_t row_bytes, uint64_t rows) {
  return sim->runtime->copy_pitched(c, l, to, to_pitch, from, from_pitch, row_bytes + 1, rows);
}

static TenonStatus ShareState(Context c, Launch l, Buffer to, Buffer from, uint64_t bytes) {
  static TenonBuffer unguarded;
  if (to->device == TENON_HOST_DEVICE) return sim->runtime->copy(c, l, to, from, bytes);
  unguarded = *to;
  usleep(200);
  return sim->runtime->copy(c, l, &unguarded, from, bytes);
}

static TenonStatus SwallowBadIndex(Context c, TenonStream* s, int64_t ns) {
  const TenonStatus status = sim->runtime->stream_wait(c, s, ns);
  return status == TENON_BAD_INDEX ? TENON_OK : status;
}

/* ---- Faults of level 2 ---- */

/* Takes the last dimension of the input for contiguous. */
static TenonStatus IgnoreStride(Context c, Launch l, const TenonCast* given) {
  int64_t strides[TENON_MAX_RANK];
  TenonTensor in = *given->in;
  for (int32_t dim = 0; dim < in.rank; ++dim) strides[dim] = in.strides[dim];
  if (in.rank > 0 && strides[in.rank - 1] > 1) strides[in.rank - 1] = 1;
  in.strides = strides;
  const TenonCast cast = {sizeof(cast), given->out, &in};
  return sim->kernels->cast(c, l, &cast);
}

static TenonStatus IgnoreBeta(Context c, Launch l, const TenonMatmul* given) {
  TenonMatmul matmul = *given;
  matmul.beta = 1;
  return sim->kernels->matmul(c, l, &matmul);
}

static TenonStatus RepeatFirstScale(Context c, Launch l, const TenonScaledMatmul* given) {
  TenonScaledMatmul product = *given;
  TenonScales scales = *given->b_scales;
  TenonTensor values = *scales.values;
  const int64_t strides[] = {0, values.strides[1]};
  values.strides = strides, scales.values = &values, product.b_scales = &scales;
  return sim->kernels->scaled_matmul(c, l, &product);
}

static TenonStatus IgnoreOffset(Context c, Launch l, const TenonRandom* given) {
  TenonRandom random = *given;
  random.offset = 0;
  return sim->kernels->random(c, l, &random);
}

static TenonStatus SkipEmptyInput(Context c, Launch l, const TenonNorm* norm) {
  return norm->in->shape[0] == 0 ? TENON_OK : sim->kernels->norm_backward(c, l, norm);
}

static TenonStatus DeclineLate(Context c, Launch l, const TenonFill* fill) {
  sim->kernels->fill(c, l, fill);
  return TENON_DECLINED;
}

static TenonStatus Crash(Context c, Launch l, const TenonFill* fill) { abort(); }

/* ---- Faults of level 3 ---- */

static TenonStatus MoveNothing(Context c, TenonCommunicator* comm, Launch l,
                               const TenonCollective* collective) {
  return TENON_OK;
}

static TenonStatus IgnoreRoot(Context c, TenonCommunicator* comm, Launch l,
                              const TenonCollective* given) {
  TenonCollective collective = *given;
  collective.root = 0;
  return sim->collectives->broadcast(c, comm, l, &collective);
}

static TenonStatus HideFailure(Context c, TenonCommunicator* comm) { return TENON_OK; }

/* ---- What the ABI allows ---- */

static TenonStatus ReadOneField(Context c, Launch l, const TenonFill* given) {
  const int64_t whole = given->start->integer;
  const TenonScalar start = {sizeof(start), TENON_INT64, whole, (double)whole, 0};
  TenonFill fill = *given;
  if (fill.out->dtype <= TENON_INT64) fill.start = &start;
  return sim->kernels->fill(c, l, &fill);
}

static TenonStatus DeclineRandom(Context c, Launch l, const TenonRandom* random) {
  return TENON_DECLINED;
}

/* ---- Extensions ---- */

/* Head size 9 has no kernel, 4 has no backward kernel, and 32 takes no mask. */
static TenonStatus TakesSomeHeads(Context c, Launch l, const TenonAttention* a) {
  const int64_t size = a->query->shape[3];
  if (size == 9 || (size == 4 && a->grad_out) || (size == 32 && a->mask)) return TENON_DECLINED;
  if (l->stream != NULL) return TENON_OK;
  return ((const TenonSupport*)sim->extensions[0])->takes->attention(c, l, a);
}

static TenonStatus AttendSomeHeads(Context c, Launch l, const TenonAttention* a) {
  if (TakesSomeHeads(c, l, a) == TENON_DECLINED) return TENON_DECLINED;
  return (a->grad_out ? sim->kernels->attention_backward : sim->kernels->attention)(c, l, a);
}

static TenonStatus Decline(Context c, Launch l, const TenonFill* fill) { return TENON_DECLINED; }

static TenonStatus Accept(Context c, Launch l, const TenonFill* fill) { return TENON_OK; }

/* ---- Starts and forks ---- */

/* For the tests to read and set, through ctypes. */
volatile int starts, hold_start;
static pid_t starter;

static TenonStatus CountStart(const TenonCore* core, Context* c, int32_t* count) {
  __sync_fetch_and_add(&starts, 1);
  while (hold_start) usleep(1000);
  usleep(100000); /* Long enough for another thread to need the driver. */
  return sim->runtime->start(core, c, count);
}

static void* Idle(void* unused) {
  for (;;) pause();
  return NULL;
}

static TenonStatus StartThread(const TenonCore* core, Context* c, int32_t* count) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, Idle, NULL) != 0) abort();
  starter = getpid();
  return sim->runtime->start(core, c, count);
}

static TenonStatus WaitForLostThread(Context c, TenonStream* s, int64_t ns) {
  if (getpid() == starter) return sim->runtime->stream_wait(c, s, ns);
  if (ns == TENON_FOREVER) Idle(NULL);
  return TENON_PENDING;
}

/* ---- Tables of other lengths ---- */

/* A copy of `length` bytes, before a page that faults. What the table lacks is not NULL. */
static const void* Resized(const void* table, size_t length) {
  const size_t page = sysconf(_SC_PAGESIZE), own = *(const size_t*)table;
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED || mprotect(pages + page, page, PROT_NONE) != 0) abort();
  char* copy = memset(pages + page - length, 0x5a, length);
  memcpy(copy, table, own < length ? own : length);
  return memcpy(copy, &length, sizeof(length));
}

const TenonDriver* tenon_driver(void) {
  static TenonDriver driver;
  static TenonRuntime runtime;
  static TenonKernels kernels, takes = {.size = sizeof(takes)};
  static TenonSupport support = {{sizeof(support), TENON_EXT_SUPPORT, 1}, &takes};
  static TenonCompiler compiler = {.extension = {sizeof(compiler), TENON_EXT_COMPILE, 1}};
  static TenonExtension unknown = {sizeof(unknown), "altered.unknown", 7};
  static const TenonExtension* extensions[] = {&unknown, &support.extension, NULL, NULL};
  static TenonCollectives collectives;
  setenv("TENON_SIM_ABI_MINOR", "1", 1);
  sim = ((const TenonDriver* (*)(void))dlsym(dlopen(SIM_PATH, RTLD_NOW), "tenon_driver"))();
  driver = *sim;
  runtime = *sim->runtime;
  kernels = *sim->kernels;
  collectives = *sim->collectives;
  driver.runtime = &runtime;
  driver.kernels = &kernels;
  driver.collectives = &collectives;
  driver.extensions = extensions;

  if (Is("streams_skip_events")) runtime.stream_wait_event = SkipEvent;
  if (Is("event_wait_does_nothing")) runtime.event_wait = ReturnEarly;
  if (Is("event_wait_hangs")) runtime.event_wait = Hang;
  if (Is("event_wait_exits")) runtime.event_wait = Exit;
  if (Is("release_leaks")) runtime.release = Leak;
  if (Is("allocate_gives_no_reason")) runtime.allocate = FailSilently;
  if (Is("addresses_repeat")) runtime.allocate = ShareAddresses;
  if (Is("offsets_have_32_bits")) runtime.copy = CutOffset;
  if (Is("pitched_copy_writes_gaps")) runtime.copy_pitched = FillGaps;
  if (Is("copy_is_not_thread_safe")) runtime.copy = ShareState;
  if (Is("bad_index_is_swallowed")) runtime.stream_wait = SwallowBadIndex;
  if (Is("cast_ignores_a_stride")) kernels.cast = IgnoreStride;
  if (Is("matmul_ignores_beta")) kernels.matmul = IgnoreBeta;
  if (Is("scales_ignore_the_depth")) kernels.scaled_matmul = RepeatFirstScale;
  if (Is("random_ignores_offset")) kernels.random = IgnoreOffset;
  if (Is("empty_input_is_skipped")) kernels.norm_backward = SkipEmptyInput;
  if (Is("fill_declines_after_writing")) kernels.fill = DeclineLate;
  if (Is("fill_crashes")) kernels.fill = Crash;
  if (Is("all_reduce_moves_nothing")) collectives.all_reduce = MoveNothing;
  if (Is("broadcast_ignores_root")) collectives.broadcast = IgnoreRoot;
  if (Is("query_hides_failure")) collectives.query = HideFailure;
  if (Is("copy_is_missing")) runtime.copy = NULL;
  if (Is("takes_refuses_in_vain")) takes.fill = Decline;
  if (Is("takes_promises_in_vain")) takes.fill = Accept, kernels.fill = Decline;
  if (Is("extension_is_listed_twice")) extensions[2] = &unknown;
  if (Is("extension_has_no_version")) unknown.version = 0;
  if (Is("extension_has_no_owner")) unknown.name = "unknown";
  if (Is("extension_has_no_size")) unknown.size = 0;
  if (Is("compiler_is_empty")) extensions[2] = &compiler.extension;
  if (Is("support_is_cut_short")) extensions[1] = Resized(&support, sizeof(TenonExtension));
  if (Is("extensions_in_minor_0")) driver.abi_minor = 0;
  if (Is("next_major")) ++driver.abi_major;

  if (Is("fill_reads_one_field")) kernels.fill = ReadOneField;
  if (Is("random_declines")) kernels.random = DeclineRandom;
  if (Is("probes")) kernels.named = ProbeKernels(sim);
  if (Is("starts_late")) runtime.start = CountStart, driver.flags = TENON_DRIVER_STARTS_LATE;
  if (Is("survives_fork") || Is("hangs_after_fork")) runtime.start = StartThread;
  if (Is("hangs_after_fork")) runtime.stream_wait = WaitForLostThread;
  if (Is("declines_some_heads") || Is("longer_tables") || Is("shorter_tables") ||
      Is("extensions_in_minor_0") || Is("support_is_cut_short")) {
    kernels.attention = kernels.attention_backward = AttendSomeHeads;
    takes.attention = takes.attention_backward = TakesSomeHeads;
  }
  if (Is("shorter_tables")) {
    support.takes = Resized(&takes, offsetof(TenonKernels, attention));
    driver.runtime = Resized(&runtime, offsetof(TenonRuntime, event_elapsed));
    driver.kernels = Resized(&kernels, offsetof(TenonKernels, elementwise));
    driver.collectives = Resized(&collectives, offsetof(TenonCollectives, all_to_all));
  }
  if (Is("longer_tables")) {
    ++driver.abi_minor, ++support.extension.version;
    support.takes = Resized(&takes, sizeof(takes) + 512);
    extensions[1] = Resized(&support, sizeof(support) + 512);
    driver.runtime = Resized(&runtime, sizeof(runtime) + 512);
    driver.kernels = Resized(&kernels, sizeof(kernels) + 512);
    driver.collectives = Resized(&collectives, sizeof(collectives) + 512);
    return Resized(&driver, sizeof(driver) + 512);
  }
  return &driver;
}
