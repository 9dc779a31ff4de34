// Device memory for tensors. One cache serves all threads: block_cache.h has its rules.
#ifndef TENON_DEVICE_MEMORY_ALLOCATOR_H_
#define TENON_DEVICE_MEMORY_ALLOCATOR_H_

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "device/stream/stream.h"

namespace tenon {

class BlockCache;

// Allocates for the current stream of the current device.
c10::Allocator* DeviceAllocator();
// Memory for work on `stream`. Its earlier work may still be using the bytes.
c10::DataPtr Allocate(size_t bytes, Stream stream);
// Those that have ever been asked for memory. It takes no lock.
std::vector<c10::DeviceIndex> DevicesInUse();
// Whether `data` came from here and is the block's sole owner.
bool OwnsBlock(const c10::DataPtr& data);
// Frees the block that starts at `address`, if there is one.
bool FreeIfBlock(void* address);

// The block that `data` starts is not reused until `stream` has passed the block's free. This holds
// on to the bytes, which a reference to the storage does not: resize_(0) frees them under it.
void RecordStream(const c10::DataPtr& data, Stream stream);

// The calling thread uses the block that starts at `address`, and so is owed a failure of the work
// that filled it. Call it only if CallerMayBeOwed.
void NoteUse(const void* address);
// Work that may fail late is about to write that block, on `stream`.
void NoteWrite(const void* address, Stream stream);

// Moves a device storage to a block of `bytes`, keeping as much of its contents as fits.
void ResizeStorage(const c10::Storage& storage, size_t bytes);

// Waits for the devices that hold free memory, and returns it to the driver.
void EmptyCache();
// Runs `use` with the allocator locked, so it must not touch a tensor or Python.
void WithCache(c10::DeviceIndex device, const std::function<void(BlockCache&)>& use);
// `gather` is asked for the origin of each allocation. Null turns that off.
void SetOriginGatherer(std::shared_ptr<c10::GatheredContext> (*gather)());

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_ALLOCATOR_H_
