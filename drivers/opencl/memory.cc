// Buffers, and copies between them and the host.
#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

// OpenCL cannot say what is free, so this knows nothing of other processes.
void FreeMemory(TenonContext* context, int32_t index, uint64_t* bytes) {
  const Device& device = context->devices.at(index);
  const uint64_t total = device.Get(CL_DEVICE_GLOBAL_MEM_SIZE);
  const std::lock_guard lock(context->mutex);
  *bytes = total - std::min(total, context->allocated[device.id]);
}

void Allocate(TenonContext* context, int32_t index, uint64_t bytes, TenonMemory** memory, void**) {
  const Device& device = context->devices.at(index);
  uint64_t room = 0;
  FreeMemory(context, index, &room);
  room = std::min(room, device.Get(CL_DEVICE_MAX_MEM_ALLOC_SIZE));
  if (bytes > room) throw Error(TENON_OUT_OF_MEMORY, "a buffer can have only ", room, " bytes");
  const std::shared_ptr<_cl_command_queue> queue(
      CL_MAKE(clCreateCommandQueue, context->cl, device.id, 0), CL(clReleaseCommandQueue));
  cl_mem buffer = CL_MAKE(clCreateBuffer, context->cl, CL_MEM_READ_WRITE, bytes, nullptr);
  // A runtime may look for the memory only at its first use, when the core cannot try again.
  if (CL(clEnqueueWriteBuffer)(queue.get(), buffer, CL_TRUE, 0, 1, "", 0, nullptr, nullptr) != 0 ||
      CL(clFinish)(queue.get()) != 0) {
    CL_CALL(clReleaseMemObject, buffer);
    throw Error(TENON_OUT_OF_MEMORY, "the OpenCL runtime found no room for ", bytes, " bytes");
  }
  const std::lock_guard lock(context->mutex);
  context->allocated[device.id] += bytes;
  *memory = reinterpret_cast<TenonMemory*>(buffer);
}

void Release(TenonContext* context, int32_t device, TenonMemory* memory) {
  const auto bytes = Info<size_t>(CL(clGetMemObjectInfo), Buffer(memory), CL_MEM_SIZE);
  CL_CALL(clReleaseMemObject, Buffer(memory));
  const std::lock_guard lock(context->mutex);
  context->allocated[context->devices.at(device).id] -= bytes;
}

TenonStatus CopyPitched(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                        uint64_t to_pitch, const TenonBuffer* from, uint64_t from_pitch,
                        uint64_t bytes, uint64_t rows) {
  if (bytes == 0 || rows == 0) return TENON_OK;
  const bool reads = to->device == TENON_HOST_DEVICE, writes = from->device == TENON_HOST_DEVICE;
  // OpenCL would move the whole buffer to the other device, from under the work that uses it.
  if (!reads && !writes && context->devices[to->device].id != context->devices[from->device].id) {
    return TENON_DECLINED;
  }
  cl_mem target = Buffer(to->memory), source = Buffer(from->memory);
  // Within one buffer OpenCL demands one pitch, and it takes a pitch of 0 to mean no gaps.
  if ((target == source && to_pitch != from_pitch) || from_pitch < bytes) return TENON_DECLINED;
  const size_t to_at[3] = {to->offset}, from_at[3] = {from->offset}, zero[3] = {};
  const size_t box[] = {bytes, rows, 1};
  Enqueue(context, launch->stream, launch->label, [&](cl_command_queue queue, cl_event* done) {
#define COPY(name, ...) CL_CALL(clEnqueue##name, queue, __VA_ARGS__, 0, nullptr, done)
    if (rows == 1 && reads) return COPY(ReadBuffer, source, 0, from->offset, bytes, to->address);
    if (rows == 1 && writes) return COPY(WriteBuffer, target, 0, to->offset, bytes, from->address);
    if (rows == 1) return COPY(CopyBuffer, source, target, from->offset, to->offset, bytes);
    if (reads) {
      COPY(ReadBufferRect, source, 0, from_at, zero, box, from_pitch, 0, to_pitch, 0, to->address);
    } else if (writes) {
      COPY(WriteBufferRect, target, 0, to_at, zero, box, to_pitch, 0, from_pitch, 0, from->address);
    } else {
      COPY(CopyBufferRect, source, target, from_at, to_at, box, from_pitch, 0, to_pitch, 0);
    }
  });
  return TENON_OK;
}

TenonStatus Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 const TenonBuffer* from, uint64_t bytes) {
  return CopyPitched(context, launch, to, bytes, from, bytes, bytes, 1);
}

}  // namespace

TenonRuntime WithMemory(TenonRuntime runtime) {
  runtime.free_memory = Guard<FreeMemory>;
  runtime.allocate = Guard<Allocate>;
  runtime.release = Guard<Release>;
  runtime.copy = Guard<Copy>;
  runtime.copy_pitched = Guard<CopyPitched>;
  return runtime;
}

}  // namespace tenon::opencl
