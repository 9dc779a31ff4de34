// The allocator's state and history, for torch.tenon.memory's snapshots.
#ifndef TENON_DEVICE_MEMORY_SNAPSHOT_H_
#define TENON_DEVICE_MEMORY_SNAPSHOT_H_

#include <pybind11/pybind11.h>

#include <cstddef>

namespace tenon {

// In the format of PyTorch's memory viewer.
pybind11::dict MemorySnapshot();
// Keeps the latest `max_entries` events, each with its Python stack if `stacks`. 0 turns that off.
void RecordMemoryHistory(bool stacks, size_t max_entries);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SNAPSHOT_H_
