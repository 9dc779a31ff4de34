// Buffers, and copies between them and the host.
#include "drivers/opencl/context.h"

namespace tenon::opencl {
namespace {

// OpenCL cannot say what is free, so this knows nothing of other processes.
void FreeMemory(TenonContext* context, int32_t index, uint64_t* bytes) {
  const Device& device = context->devices.at(index);
  const auto total = device.Get<cl_ulong>(CL_DEVICE_GLOBAL_MEM_SIZE);
  const std::lock_guard lock(context->mutex);
  *bytes = total - std::min(total, context->allocated[device.id]);
}

void Allocate(TenonContext* context, int32_t index, uint64_t bytes, TenonMemory** memory, void**) {
  const Device& device = context->devices.at(index);
  uint64_t most = 0;
  FreeMemory(context, index, &most);
  most = std::min(most, device.Get<cl_ulong>(CL_DEVICE_MAX_MEM_ALLOC_SIZE));
  if (bytes > most)
    throw Error(TENON_OUT_OF_MEMORY, "OpenCL has room for ", most, " bytes at once");
  std::unique_ptr<_cl_mem, decltype(&clReleaseMemObject)> buffer(
      CL_MAKE(clCreateBuffer, context->cl, CL_MEM_READ_WRITE, bytes, nullptr),
      CL(clReleaseMemObject));
  // A runtime may find the memory only at its first use, which is too late to free the cache.
  const std::shared_ptr<_cl_command_queue> queue(
      CL_MAKE(clCreateCommandQueue, context->cl, device.id, 0), CL(clReleaseCommandQueue));
  CL_CALL(clEnqueueWriteBuffer, queue.get(), buffer.get(), CL_TRUE, 0, 1, "", 0, nullptr, nullptr);
  const std::lock_guard lock(context->mutex);
  context->allocated[device.id] += bytes;
  *memory = reinterpret_cast<TenonMemory*>(buffer.release());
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
  // Within one buffer, OpenCL demands one pitch.
  if (rows > 1 && (std::min(to_pitch, from_pitch) < bytes ||
                   (!reads && !writes && target == source && to_pitch != from_pitch))) {
    return TENON_DECLINED;
  }
  const size_t to_at[3] = {to->offset}, from_at[3] = {from->offset}, zero[3] = {};
  const size_t region[] = {bytes, rows, 1};
  Enqueue(context, launch->stream, launch->label, [&](cl_command_queue queue, cl_event* done) {
#define COPY(name, ...) CL_CALL(clEnqueue##name, queue, __VA_ARGS__, 0, nullptr, done)
    if (rows == 1) {
      if (reads) return COPY(ReadBuffer, source, CL_FALSE, from->offset, bytes, to->address);
      if (writes) return COPY(WriteBuffer, target, CL_FALSE, to->offset, bytes, from->address);
      return COPY(CopyBuffer, source, target, from->offset, to->offset, bytes);
    }
    if (reads) {
      return COPY(ReadBufferRect, source, CL_FALSE, from_at, zero, region, from_pitch, 0, to_pitch,
                  0, to->address);
    }
    if (writes) {
      return COPY(WriteBufferRect, target, CL_FALSE, to_at, zero, region, to_pitch, 0, from_pitch,
                  0, from->address);
    }
    COPY(CopyBufferRect, source, target, from_at, to_at, region, from_pitch, 0, to_pitch, 0);
  });
  return TENON_OK;
}

TenonStatus Copy(TenonContext* context, const TenonLaunch* launch, const TenonBuffer* to,
                 const TenonBuffer* from, uint64_t bytes) {
  return CopyPitched(context, launch, to, bytes, from, bytes, bytes, 1);
}

}  // namespace

void AddMemory(TenonRuntime& runtime) {
  runtime.free_memory = Guard<FreeMemory>;
  runtime.allocate = Guard<Allocate>;
  runtime.release = Guard<Release>;
  runtime.copy = Guard<Copy>;
  runtime.copy_pitched = Guard<CopyPitched>;
}

}  // namespace tenon::opencl
