/* The OpenCL driver at OPENCL_PATH, with its compiler changed as ALTERATION says. */
#define _GNU_SOURCE
#define TENON_ABI_MINOR 1

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <tenon/ext/compile.h>
#include <unistd.h>

typedef void (*Emit)(void*, const void*, size_t);

static const TenonDriver* opencl;
static const TenonCompiler* real;
static const TenonCore* core;

static int Is(const char* name) {
  const char* chosen = getenv("ALTERATION");
  return chosen != NULL && strcmp(chosen, name) == 0;
}

static TenonStatus Start(const TenonCore* lent, TenonContext** context, int32_t* count) {
  core = lent;
  return opencl->runtime->start(lent, context, count);
}

static TenonStatus Target(TenonContext* context, int32_t device, TenonTarget* target) {
  const TenonStatus status = real->target(context, device, target);
  if (Is("group_size_is_odd")) target->group_size = 48;
  if (Is("is_another_device")) target->identity = "another";
  if (Is("has_the_least_limits")) target->shared_bytes = 16384, target->argument_bytes = 1024;
  if (getenv("VECTOR_WIDTH") != NULL) target->vector_width = atoi(getenv("VECTOR_WIDTH"));
  return status;
}

/* A source that holds the text in REFUSED gets a mistake. */
static TenonStatus Compile(TenonContext* context, int32_t device, const char* source, Emit emit,
                           void* sink) {
  static _Atomic int begun;
  if (++begun == 1 && Is("first_compilation_is_slow")) usleep(3100000);
  while (Is("compilation_awaits_another") && begun < 2) usleep(1000);
  const char* refused = getenv("REFUSED");
  if (refused != NULL && strstr(source, refused) != NULL) source = "int planted_mistake = ;";
  return real->compile(context, device, source, emit, sink);
}

static TenonStatus Load(TenonContext* context, int32_t device, const void* binary, size_t bytes,
                        TenonProgram** program) {
  static int loads;
  if (Is("first_load_fails") && loads++ == 0) return core->fail(TENON_INVALID, "a stale binary");
  return real->load(context, device, binary, bytes, program);
}

static TenonStatus Launch(TenonContext* context, const TenonLaunch* launch,
                          const TenonDispatch* dispatch) {
  static int launches;
  if (Is("second_launch_fails") && ++launches == 2) return core->fail(TENON_OUT_OF_MEMORY, "full");
  return real->launch(context, launch, dispatch);
}

const TenonDriver* tenon_driver(void) {
  static TenonDriver driver;
  static TenonRuntime runtime;
  static TenonCompiler compiler;
  static const TenonExtension* extensions[] = {&compiler.extension, NULL};
  opencl = ((const TenonDriver* (*)(void))dlsym(dlopen(OPENCL_PATH, RTLD_NOW), "tenon_driver"))();
  real = (const TenonCompiler*)opencl->extensions[0];
  driver = *opencl, runtime = *opencl->runtime, compiler = *real;
  driver.runtime = &runtime, driver.extensions = extensions;
  runtime.start = Start;
  compiler.target = Target, compiler.compile = Compile, compiler.load = Load;
  compiler.launch = Launch;
  if (Is("is_another_version")) driver.version = "another";
  return &driver;
}
