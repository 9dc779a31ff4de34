// Allocation of device memory and of pinned memory.
#include <algorithm>
#include <map>

#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

void KeepsAllocationsApart(Session& session) {
  std::map<uintptr_t, size_t> spans;
  for (int32_t device = 0; device < session.device_count; ++device) {
    const TenonLaunch launch = session.NewLaunch(device);
    const size_t sizes[] = {1, 100, 4096, 100, 2 << 20, 4097};
    std::vector<TenonBuffer> buffers;
    for (const size_t size : sizes) {
      buffers.push_back(session.Allocate(size, device));
      const auto address = reinterpret_cast<uintptr_t>(buffers.back().address);
      ExpectRule("memory.alignment", address % session.Info(device).alignment == 0,
                 "an address is not a multiple of the device's alignment");
      for (const auto& [other, length] : spans) {
        Expect(address >= other + length || other >= address + size,
               "two allocations share addresses; leave them NULL if each device has its own");
      }
      if (address != 0) spans.emplace(address, size);
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      session.Write(launch, buffers[i], RandomBytes(i, sizes[i]).data(), sizes[i]);
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      ExpectBytes(session.Download<char>(launch, buffers[i], sizes[i]), RandomBytes(i, sizes[i]),
                  "an allocation that was written and read back");
    }
  }
}

void RefusesTooMuch(Session& session) {
  for (const uint64_t bytes : {session.Info().total_memory + 1, UINT64_MAX}) {
    TenonMemory* memory = nullptr;
    void* address = nullptr;
    LastError().clear();
    ExpectFailure(session.runtime->allocate(session.context, 0, bytes, &memory, &address),
                  TENON_OUT_OF_MEMORY, Join("allocating ", bytes, " bytes"));
  }
  const TenonLaunch launch = session.NewLaunch();
  ExpectBytes(session.Download<char>(launch, session.Upload(launch, RandomBytes(0, 99)), 99),
              RandomBytes(0, 99), "after running out of memory");
}

void ReusesReleasedMemory(Session& session) {
  const TenonDeviceInfo info = session.Info();
  uint64_t bytes = std::max<uint64_t>(session.FreeMemory() / 8, 1);
  if (info.max_allocation != 0) bytes = std::min(bytes, info.max_allocation);
  const uint64_t rounds = std::min<uint64_t>(info.total_memory / bytes + 1, 1000);
  for (uint64_t round = 0; round < rounds; ++round) session.Release(session.Allocate(bytes));
}

void IsHostAddressable(Session& session) {
  Need(session.Info().flags & TENON_DEVICE_HOST_ADDRESSABLE);
  const TenonLaunch launch = session.NewLaunch();
  const TenonBuffer buffer = session.Upload(launch, RandomBytes(1, 5000));
  char* address = static_cast<char*>(buffer.address);
  Expect(address != nullptr, "allocate gave no address");
  ExpectBytes({address, address + 5000}, RandomBytes(1, 5000), "the host's read");
  std::ranges::copy(RandomBytes(2, 5000), address);
  ExpectBytes(session.Download<char>(launch, buffer, 5000), RandomBytes(2, 5000),
              "the host's write");
}

void PinsMemory(Session& session) {
  Need(session.runtime->allocate_pinned != nullptr);
  constexpr size_t kSize = 100'001;
  void* address = nullptr;
  Require(session.runtime->allocate_pinned(session.context, 2 * kSize, &address),
          "allocate_pinned");
  char* pinned = static_cast<char*>(address);
  std::ranges::copy(RandomBytes(1, kSize), pinned);
  const TenonLaunch launch = session.NewLaunch();
  const TenonBuffer buffer = session.Allocate(kSize);
  session.Copy(launch, buffer, HostBuffer(pinned), kSize);
  session.Read(launch, pinned + kSize, buffer, kSize);
  ExpectBytes({pinned + kSize, pinned + 2 * kSize}, RandomBytes(1, kSize),
              "to the device and back");
  Require(session.runtime->release_pinned(session.context, address), "release_pinned");
}

void ReachesPast4GiB(Session& session) {
  constexpr int64_t kFar = int64_t{1} << 32, kTwo = 2, kOne = 1;
  const uint64_t limit = session.Info().max_allocation;
  Need(session.FreeMemory() > 2 * kFar && (limit == 0 || limit >= kFar + 8),
       "needs 8 GiB free, and an allocation of over 4");
  const TenonLaunch launch = session.NewLaunch();
  const TenonBuffer big = session.Allocate(kFar + 8), pair = session.Allocate(2);
  session.Write(launch, big, "a", 1);
  session.Write(launch, Offset(big, kFar), "b", 1);
  ExpectBytes(session.Download<char>(launch, big, 1), {'a'}, "after a copy to offset 2^32");
  ExpectBytes(session.Download<char>(launch, Offset(big, kFar), 1), {'b'}, "at offset 2^32");
  if (session.kernels->cast == nullptr) return;
  const TenonTensor in = {sizeof(in), &big, TENON_UINT8, 1, &kTwo, &kFar};
  const TenonTensor out = {sizeof(out), &pair, TENON_UINT8, 1, &kTwo, &kOne};
  const TenonCast cast = {sizeof(cast), &out, &in};
  const TenonStatus status = session.kernels->cast(session.context, &launch, &cast);
  if (status == TENON_DECLINED) return;
  Require(status, "cast");
  ExpectBytes(session.Download<char>(launch, pair, 2), {'a', 'b'}, "a cast with stride 2^32");
}

}  // namespace

Checks MemoryChecks() {
  return {
      {"memory.allocations_stay_apart", KeepsAllocationsApart},
      {"memory.refuses_too_much_and_says_why", RefusesTooMuch},
      {"memory.release_gives_it_back", ReusesReleasedMemory},
      {"memory.host_addressable", IsHostAddressable},
      {"memory.pinned", PinsMemory},
      {"memory.past_4_gib", ReachesPast4GiB},
  };
}

}  // namespace tenon::conformance
