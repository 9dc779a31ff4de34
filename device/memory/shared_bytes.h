#ifndef TENON_DEVICE_MEMORY_SHARED_BYTES_H_
#define TENON_DEVICE_MEMORY_SHARED_BYTES_H_

#include <c10/core/Storage.h>

namespace tenon {

// A second storage that owns the same bytes, and keeps them if the first is resized or destroyed.
// Any thread may drop either. c10's RefcountedDeleter cannot serve: it decrements its count and
// then reads it again, so two threads may both free the bytes.
c10::Storage ShareBytes(const c10::Storage& storage);

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SHARED_BYTES_H_
