#ifndef TENON_DRIVERS_HOST_COLLECTIVES_STREAMING_COPY_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_STREAMING_COPY_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace tenon::host {

// As memcpy, with non-temporal stores. They leave nothing in this core's cache, and do not read the
// lines that they replace.
inline void StreamingCopy(char* to, const char* from, uint64_t bytes) {
  uint64_t done = 0;
#if defined(__x86_64__)
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % 64);
  std::memcpy(to, from, done);
  for (; bytes - done >= 64; done += 64) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* line = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) _mm_stream_si128(line + i, _mm_loadu_si128(source + i));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_STREAMING_COPY_H_
