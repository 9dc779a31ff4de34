/* Faults of the compile extension, in the OpenCL driver. */
#include <stdio.h>
#include <tenon/ext/compile.h>

#include "planted.h"

typedef void (*Emit)(void*, const void*, size_t);

static const TenonCompiler* real;
static char identity[1024];

static const char* AddedToPrelude(void) {
  if (Is("barrier_does_nothing")) return "#undef TENON_BARRIER\n#define TENON_BARRIER()";
  if (Is("groups_have_16_bits"))
    return "#undef TENON_GROUP\n#define TENON_GROUP (ushort)get_group_id(0)";
  if (Is("sums_are_reordered")) return "#pragma float_control(precise, off)";
  if (Is("products_are_fused")) return "#pragma clang fp contract(fast)";
  if (Is("double_is_a_float")) return "#define double float";
  if (Is("bfloat16_is_truncated"))
    return "#define TENON_TO_BFLOAT16(x) (__builtin_astype(x, uint) >> 16)";
  if (Is("compiler_lacks_a_function")) return "#define exp no_such_function";
  return "";
}

static TenonStatus Target(Context c, int32_t device, TenonTarget* target) {
  const TenonStatus status = real->target(c, device, target);
  char* prelude = NULL;
  if (asprintf(&prelude, "%s\n%s\n", target->prelude, AddedToPrelude()) < 0) abort();
  target->prelude = prelude;
  if (Is("group_size_is_odd")) target->group_size = 48;
  if (Is("identity_is_in_a_reused_buffer")) target->identity = strcpy(identity, "a chip");
  return status;
}

static void EmitInPieces(void* pair, const void* binary, size_t bytes) {
  const Emit emit = (Emit)((void**)pair)[0];
  emit(((void**)pair)[1], binary, 16),
      emit(((void**)pair)[1], (const char*)binary + 16, bytes - 16);
}

/* The binary of the latest compilation. */
static struct {
  void* data;
  size_t bytes;
} kept;

static void Keep(void* unused, const void* binary, size_t bytes) {
  kept.data = memcpy(malloc(bytes), binary, bytes), kept.bytes = bytes;
}

static TenonStatus Compile(Context c, int32_t device, const char* source, Emit emit, void* sink) {
  if (Is("identity_is_in_a_reused_buffer")) strcpy(identity, "options");
  /* As a file of one name would be, which the compiler reads once it has started. */
  static char shared_source[1 << 16];
  if (Is("threads_share_a_source")) source = strcpy(shared_source, source), usleep(300000);
  if (Is("binary_comes_in_pieces"))
    return real->compile(c, device, source, EmitInPieces, (void*[]){(void*)emit, sink});
  if (Is("binary_is_only_a_key"))
    return emit(sink, "latest", 6), real->compile(c, device, source, Keep, NULL);
  const TenonStatus status = real->compile(c, device, source, emit, sink);
  return status != TENON_OK && Is("log_is_lost") ? core->fail(status, "it failed") : status;
}

static TenonStatus Load(Context c, int32_t device, const void* binary, size_t bytes,
                        TenonProgram** program) {
  if (Is("binary_is_only_a_key")) binary = kept.data, bytes = kept.bytes;
  return real->load(c, device, binary, bytes, program);
}

static TenonLaunch held_launch;
static TenonDispatch held;

static void LaunchHeld(Context c) { real->launch(c, &held_launch, &held); }

static TenonStatus LaunchProgram(Context c, Launch l, const TenonDispatch* given) {
  /* As clSetKernelArg keeps them, in the kernel. */
  static int64_t shared_words[2];
  static TenonMemory* shared_memories[2];
  int64_t words[512] = {0};
  TenonDispatch a = *given;
  if (Is("large_grid_is_declined") && a.group_count > 65535) return TENON_DECLINED;
  if (Is("only_256_bytes_of_words_arrive")) a.words = memcpy(words, a.words, 256);
  if (Is("threads_share_words")) a.words = memcpy(shared_words, a.words, sizeof(shared_words));
  if (Is("threads_share_memories") || Is("launch_keeps_its_words")) {
    a.memories = memcpy(shared_memories, a.memories, sizeof(shared_memories));
  }
  if (Is("launch_keeps_its_words"))
    return held_launch = *l, held = a, Defer(c, l->stream, LaunchHeld);
  if (!Is("launch_uses_a_default_stream")) return real->launch(c, l, &a);
  const TenonLaunch moved = Elsewhere(c, l);
  real->launch(c, &moved, &a);
  return base->runtime->stream_wait(c, moved.stream, TENON_FOREVER);
}

void PlantInCompiler(void) {
  static TenonCompiler own;
  if ((real = BaseExtension(TENON_EXT_COMPILE)) == NULL) return;
  own = (TenonCompiler){real->extension, Target, Compile, Load, LaunchProgram, real->unload};
  Offer(&own.extension);
}
