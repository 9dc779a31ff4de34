/* Faults of level 1. */
#include <dlfcn.h>
#include <sys/mman.h>

#include "planted.h"

#define REAL base->runtime

static pid_t loader;
static _Atomic int open_streams, stopped;

/* ---- What the other files use too ---- */

TenonLaunch Elsewhere(Context c, Launch l) {
  static TenonStream* own;
  uintptr_t native;
  if (own == NULL) REAL->stream_create(c, l->device, 0, &own, &native);
  TenonLaunch moved = *l;
  moved.stream = own;
  return moved;
}

static TenonStream* deferred_on;
static void (*deferred)(Context);

static void Flush(Context c, TenonStream* stream) {
  if (stream != deferred_on) return;
  deferred_on = NULL;
  deferred(c);
}

TenonStatus Defer(Context c, TenonStream* stream, void (*work)(Context)) {
  deferred_on = stream, deferred = work;
  return TENON_OK;
}

/* ---- Starting and stopping ---- */

static void DemandStop(void) {
  if (!stopped) abort(); /* As a static std::thread does that nobody has joined. */
}

static TenonStatus Start(const TenonCore* lent, Context* c, int32_t* count) {
  core = lent;
  if (Is("entry_point_opens_the_chip") && getpid() != loader) {
    return core->fail(TENON_FAILED, "the chip was opened by another process");
  }
  if (Is("exit_needs_stop")) atexit(DemandStop);
  const TenonStatus status = REAL->start(lent, c, count);
  if (Is("start_counts_no_device")) *count = 0;
  return status;
}

static TenonStatus Stop(Context c) {
  if (Is("stop_refuses_open_handles") && open_streams > 0) return core->fail(TENON_INVALID, "busy");
  stopped = 1;
  return REAL->stop(c);
}

static TenonStatus DeviceInfo(Context c, int32_t device, TenonDeviceInfo* info) {
  if (Is("sizes_must_be_equal") && info->size != sizeof(*info))
    return core->fail(TENON_INVALID, "size");
  const TenonStatus status = REAL->device_info(c, device, info);
  if (Is("claims_to_be_addressable")) info->flags |= TENON_DEVICE_HOST_ADDRESSABLE;
  if (Is("priorities_count_upwards")) info->highest_priority = 3;
  return status;
}

/* ---- Memory and copies ---- */

static TenonStatus Allocate(Context c, int32_t device, uint64_t bytes, TenonMemory** memory,
                            void** address) {
  static TenonMemory* newest;
  const TenonStatus status = REAL->allocate(c, device, bytes, memory, address);
  if (status != TENON_OK && Is("allocate_gives_no_reason")) core->fail(status, "");
  if (status != TENON_OK && Is("exhaustion_is_just_a_failure")) return TENON_FAILED;
  if (status != TENON_OK && Is("allocate_throws")) {
    void* runtime = dlopen("libstdc++.so.6", RTLD_NOW);
    ((void (*)(void))dlsym(runtime, "_ZSt17__throw_bad_allocv"))();
  }
  if (Is("addresses_repeat")) *address = (void*)((uintptr_t)1 << 40);
  if (Is("addresses_follow_a_header")) *address = (char*)*address + 16;
  if (Is("allocate_is_not_thread_safe")) newest = *memory, usleep(200), *memory = newest;
  return status;
}

static TenonStatus Release(Context c, int32_t device, TenonMemory* memory) {
  return Is("release_leaks") ? TENON_OK : REAL->release(c, device, memory);
}

static TenonStatus Pin(Context c, uint64_t bytes, void** address) {
  const int access = Is("pinned_memory_is_the_devices") ? PROT_NONE : PROT_READ | PROT_WRITE;
  *address = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return TENON_OK;
}

static TenonStatus Unpin(Context c, void* address) { return TENON_OK; }

static struct {
  TenonLaunch launch;
  TenonBuffer own_to, own_from;
  Buffer to, from;
  uint64_t bytes;
} held;

static void CopyHeld(Context c) { REAL->copy(c, &held.launch, held.to, held.from, held.bytes); }

static TenonStatus Copy(Context c, Launch l, Buffer given, Buffer from, uint64_t bytes) {
  static TenonBuffer unguarded;
  TenonBuffer to = *given;
  const int uploads = from->device == TENON_HOST_DEVICE, downloads = to.device == TENON_HOST_DEVICE;
  if (!Is("uploads_wait_for_a_flush")) Flush(c, l->stream);
  if (Is("uploads_wait_for_a_flush") && uploads) {
    held.launch = *l, held.own_to = to, held.own_from = *from, held.bytes = bytes;
    held.to = &held.own_to, held.from = &held.own_from;
    return Defer(c, l->stream, CopyHeld);
  }
  if (Is("copy_keeps_its_buffers")) {
    held.launch = *l, held.to = given, held.from = from, held.bytes = bytes;
    return Defer(c, l->stream, CopyHeld);
  }
  if (Is("copy_moves_whole_words")) bytes &= ~(uint64_t)3;
  if (Is("offsets_have_32_bits")) to.offset = (uint32_t)to.offset;
  if (Is("copy_cannot_push") && !downloads && to.device != l->device) return TENON_OK;
  if (Is("copy_is_not_thread_safe") && !downloads) unguarded = to, usleep(200), to = unguarded;
  if (Is("copies_share_arguments")) {
    unguarded = to;
    return REAL->copy(c, l, &unguarded, from, bytes);
  }
  return REAL->copy(c, l, &to, from, bytes);
}

static TenonStatus FillGaps(Context c, Launch l, Buffer to, uint64_t to_pitch, Buffer from,
                            uint64_t from_pitch, uint64_t row_bytes, uint64_t rows) {
  return REAL->copy_pitched(c, l, to, to_pitch, from, from_pitch, row_bytes + 1, rows);
}

/* ---- Streams and events ---- */

/* The handles of device 1. */
static void* _Atomic far_handles[4096];
static _Atomic int far_count;

static int IsFar(const void* handle) {
  for (int i = 0; i < far_count; ++i) {
    if (far_handles[i] == handle) return 1;
  }
  return 0;
}

static TenonStatus StreamCreate(Context c, int32_t device, int32_t priority, TenonStream** stream,
                                uintptr_t* native) {
  const TenonStatus status = REAL->stream_create(c, device, priority, stream, native);
  if (device == 1) far_handles[far_count++] = *stream;
  if (++open_streams == 1 && Is("default_stream_is_null")) *stream = NULL;
  return status;
}

static TenonStatus StreamDestroy(Context c, TenonStream* stream) {
  --open_streams;
  if (Is("stream_is_destroyed_twice")) REAL->stream_destroy(c, stream);
  return REAL->stream_destroy(c, stream);
}

static TenonStatus StreamWait(Context c, TenonStream* stream, int64_t ns) {
  static int failed;
  /* The runtime's threads began with `start`, so a child's work never ends. */
  while (Is("hangs_after_fork") && getpid() != loader) pause();
  /* The header allows this one. */
  if (Is("refuses_a_child") && getpid() != loader) return core->fail(TENON_FAILED, "it was forked");
  Flush(c, stream);
  if (Is("stream_poll_blocks") && ns == 0) ns = TENON_FOREVER;
  if (Is("failures_belong_to_the_device") && indexing_stream != NULL) stream = indexing_stream;
  if (Is("failures_come_early") && indexing_event != NULL) {
    const TenonStatus early = REAL->event_wait(c, indexing_event, TENON_FOREVER);
    if (early != TENON_OK) return early;
  }
  const TenonStatus status = REAL->stream_wait(c, stream, ns);
  if (Is("timeout_counts_as_done") && status == TENON_PENDING) return TENON_OK;
  if (Is("bad_index_persists") && failed) return core->fail(TENON_BAD_INDEX, "an earlier failure");
  if (status != TENON_BAD_INDEX) return status;
  failed = 1;
  if (Is("failures_lose_their_label"))
    return core->fail(status, "gather: an index is out of range");
  if (Is("failures_stay_on_their_stream") && stream != indexing_stream) return TENON_OK;
  return Is("stream_wait_drops_failures") ? TENON_OK : status;
}

static TenonStream* follower;
static TenonEvent* followed;

static void Follow(Context c) { REAL->stream_wait_event(c, follower, followed); }

static TenonStatus StreamWaitEvent(Context c, TenonStream* stream, TenonEvent* event) {
  if (Is("streams_skip_events")) return TENON_OK;
  if (Is("events_end_at_their_device") && IsFar(stream) != IsFar(event)) return TENON_OK;
  if (Is("host_waits_for_the_stream")) return REAL->event_wait(c, event, TENON_FOREVER);
  if (Is("stream_looks_at_the_event_later"))
    return follower = stream, followed = event, Defer(c, stream, Follow);
  return REAL->stream_wait_event(c, stream, event);
}

static TenonStatus EventCreate(Context c, int32_t device, int32_t timed, TenonEvent** event) {
  const TenonStatus status = REAL->event_create(c, device, timed, event);
  if (device == 1) far_handles[far_count++] = *event;
  return status;
}

static _Atomic int records;

static TenonStatus EventRecord(Context c, TenonEvent* event, TenonStream* stream) {
  ++records;
  if (Is("record_finishes_the_stream")) REAL->stream_wait(c, stream, TENON_FOREVER);
  return REAL->event_record(c, event, stream);
}

static TenonStatus EventWait(Context c, TenonEvent* event, int64_t ns) {
  if (Is("event_wait_does_nothing")) return TENON_OK;
  if (Is("event_begins_unsignalled") && records == 0) return TENON_PENDING;
  if (Is("event_wait_exits") && records == 0) exit(0);
  if (Is("event_poll_blocks") && ns == 0) ns = TENON_FOREVER;
  const TenonStatus status = REAL->event_wait(c, event, ns);
  const int drops = Is("event_wait_drops_failures") || (Is("event_poll_drops_failures") && ns == 0);
  return drops && status != TENON_PENDING ? TENON_OK : status;
}

static TenonStatus ElapsedSeconds(Context c, TenonEvent* start, TenonEvent* end, double* time) {
  const TenonStatus status = REAL->event_elapsed(c, start, end, time);
  *time /= 1000;
  return status;
}

void PlantInRuntime(TenonRuntime* r) {
  loader = getpid();
  r->start = Start, r->stop = Stop, r->device_info = DeviceInfo;
  r->allocate = Allocate, r->release = Release, r->copy = Copy;
  r->stream_create = StreamCreate, r->stream_destroy = StreamDestroy;
  r->stream_wait = StreamWait, r->stream_wait_event = StreamWaitEvent;
  r->event_create = EventCreate, r->event_record = EventRecord, r->event_wait = EventWait;
  r->allocate_pinned = Pin, r->release_pinned = Unpin;
  if (Is("pitched_copy_writes_gaps")) r->copy_pitched = FillGaps;
  if (Is("elapsed_time_is_in_seconds")) r->event_elapsed = ElapsedSeconds;
}
