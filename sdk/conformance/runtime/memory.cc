// Level 1: the tables, devices, memory and copies.
#include <algorithm>
#include <bit>
#include <cctype>
#include <cstring>
#include <map>
#include <set>

#include "sdk/conformance/check.h"

namespace tenon::conformance {
namespace {

bool IsIdentifier(std::string_view name) {
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && std::isdigit(name[0]) == 0 && std::ranges::all_of(name, allowed);
}

template <typename... Functions>
bool AllSet(Functions... functions) {
  return (... && (functions != nullptr));
}

void Starts(Session& session) {
  const TenonDriver& tables = session.tables;
  Expect(tables.size >= offsetof(TenonDriver, collectives) + sizeof(void*),
         "TenonDriver's `size` is too small: ", tables.size);
  Expect(tables.name != nullptr && IsIdentifier(tables.name), "the name is not a C identifier");
  const TenonRuntime& r = *session.runtime;
  Expect(AllSet(r.stop, r.device_info, r.free_memory, r.allocate, r.release, r.copy),
         "stop, device_info, free_memory, allocate, release and copy are required");
  Expect(AllSet(r.stream_create, r.stream_destroy, r.stream_wait, r.stream_wait_event),
         "all four stream functions are required");
  Expect(AllSet(r.event_create, r.event_destroy, r.event_record, r.event_wait),
         "every event function but event_elapsed is required");
  Expect(AllSet(r.allocate_pinned) == AllSet(r.release_pinned),
         "allocate_pinned and release_pinned come as a pair");
  const TenonCollectives& c = *session.collectives;
  Expect(!AllSet(c.create) || AllSet(c.destroy, c.abort, c.query, c.all_reduce, c.all_gather,
                                     c.reduce_scatter, c.broadcast, c.exchange),
         "every function of level 3 but all_to_all is required");
  Expect(session.device_count > 0, "start found no device");
  Remark(Join(tables.name, " ", tables.version != nullptr ? tables.version : "", ", ABI ",
              tables.abi_major, ".", tables.abi_minor, ", ", session.device_count, " device(s)"));
}

uint64_t FreeMemory(const Session& session, int32_t device = 0) {
  uint64_t bytes = 0;
  Require(session.runtime->free_memory(session.context, device, &bytes), "free_memory");
  return bytes;
}

void DescribesDevices(Session& session) {
  for (int32_t device = 0; device < session.device_count; ++device) {
    const TenonDeviceInfo info = session.Info(device);
    const auto expect = [&](bool holds, const char* what) {
      Expect(holds, "device ", device, ": ", what);
    };
    expect(info.name[0] != '\0' && std::memchr(info.name, 0, sizeof(info.name)) != nullptr,
           "its name is empty or has no end");
    expect(std::has_single_bit(info.alignment), "its alignment is not a power of two");
    expect(info.highest_priority <= 0, "its highest priority is above 0");
    const uint64_t free = FreeMemory(session, device);
    expect(0 < free && free <= info.total_memory, "its free memory is 0 or exceeds the total");
  }
}

// The results of named kernels have no reference here.
void NamedKernelsHaveSchemas(Session& session) {
  const TenonNamedKernel* const* kernel = session.kernels->named;
  Need(kernel != nullptr && *kernel != nullptr);
  std::set<std::string> names;
  for (; *kernel != nullptr; ++kernel) {
    Expect((*kernel)->size >= offsetof(TenonNamedKernel, run) + sizeof(void*) &&
               AllSet((*kernel)->schema, (*kernel)->run),
           "named kernel ", names.size(), " lacks its size, schema or function");
    const std::string schema = (*kernel)->schema;
    Expect(schema.find("!)") < schema.find("->") && schema.find("->") != std::string::npos,
           "this schema writes to no argument, or has no `->`: ", schema);
    Expect(names.insert(schema.substr(0, schema.find('('))).second, "named twice: ", schema);
  }
  Remark(Join(names.size(), " schemas; their results are not checked"));
}

void KeepsAllocationsApart(Session& session) {
  std::map<uintptr_t, size_t> spans;
  for (int32_t device = 0; device < session.device_count; ++device) {
    const TenonLaunch launch = session.NewLaunch(device);
    const size_t sizes[] = {1, 100, 4096, 100, 2 << 20, 4097};
    std::vector<TenonBuffer> buffers;
    for (const size_t size : sizes) {
      buffers.push_back(session.Allocate(size, device));
      const auto address = reinterpret_cast<uintptr_t>(buffers.back().address);
      Expect(address % session.Info(device).alignment == 0,
             "an address is not a multiple of the device's alignment");
      for (const auto& [other, length] : spans) {
        Expect(address >= other + length || other >= address + size,
               "two allocations share addresses; leave them NULL if each device has its own");
      }
      if (address != 0) spans.emplace(address, size);
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      session.Write(launch, buffers[i], Noise(i, sizes[i]).data(), sizes[i]);
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      ExpectBytes(session.Download<char>(launch, buffers[i], sizes[i]), Noise(i, sizes[i]),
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
  ExpectBytes(session.Download<char>(launch, session.Upload(launch, Noise(0, 99)), 99),
              Noise(0, 99), "after running out of memory");
}

void ReusesReleasedMemory(Session& session) {
  const TenonDeviceInfo info = session.Info();
  uint64_t bytes = std::max<uint64_t>(FreeMemory(session) / 8, 1);
  if (info.max_allocation != 0) bytes = std::min(bytes, info.max_allocation);
  const uint64_t rounds = std::min<uint64_t>(info.total_memory / bytes + 1, 1000);
  for (uint64_t round = 0; round < rounds; ++round) session.Release(session.Allocate(bytes));
}

void IsHostAddressable(Session& session) {
  Need(session.Info().flags & TENON_DEVICE_HOST_ADDRESSABLE);
  const TenonLaunch launch = session.NewLaunch();
  const TenonBuffer buffer = session.Upload(launch, Noise(1, 5000));
  char* address = static_cast<char*>(buffer.address);
  Expect(address != nullptr, "allocate gave no address");
  ExpectBytes({address, address + 5000}, Noise(1, 5000), "the host's read");
  std::ranges::copy(Noise(2, 5000), address);
  ExpectBytes(session.Download<char>(launch, buffer, 5000), Noise(2, 5000), "the host's write");
}

void PinsMemory(Session& session) {
  Need(AllSet(session.runtime->allocate_pinned));
  constexpr size_t kSize = 100'001;
  void* address = nullptr;
  Require(session.runtime->allocate_pinned(session.context, 2 * kSize, &address),
          "allocate_pinned");
  char* pinned = static_cast<char*>(address);
  std::ranges::copy(Noise(1, kSize), pinned);
  const TenonLaunch launch = session.NewLaunch();
  const TenonBuffer buffer = session.Allocate(kSize);
  session.Copy(launch, buffer, HostBuffer(pinned), kSize);
  session.Read(launch, pinned + kSize, buffer, kSize);
  ExpectBytes({pinned + kSize, pinned + 2 * kSize}, Noise(1, kSize), "to the device and back");
  Require(session.runtime->release_pinned(session.context, address), "release_pinned");
}

void ReachesPast4GiB(Session& session) {
  constexpr int64_t kFar = int64_t{1} << 32, kTwo = 2, kOne = 1;
  const uint64_t limit = session.Info().max_allocation;
  Need(FreeMemory(session) > 2 * kFar && (limit == 0 || limit >= kFar + 8),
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

// Copies `rows` runs between the host and devices, at odd offsets. Returns false if it is declined.
bool CopyRows(Session& session, const TenonLaunch& launch, int32_t to_device, int32_t from_device,
              uint64_t run, uint64_t rows) {
  const uint64_t from_pitch = run + 3, to_pitch = run + 8;
  const Bytes source = Noise(run, 5 + rows * from_pitch);
  Bytes expected = Noise(run + 1, 9 + rows * to_pitch), found = expected;
  const auto place = [&](int32_t device, const Bytes& bytes) {
    if (device == TENON_HOST_DEVICE) return HostBuffer(bytes.data());
    return session.Upload(device == launch.device ? launch : session.NewLaunch(device), bytes);
  };
  const TenonBuffer target = place(to_device, found);
  const TenonBuffer to = Offset(target, 9), from = Offset(place(from_device, source), 5);
  const TenonRuntime& runtime = *session.runtime;
  const TenonStatus status = rows == 1
                                 ? runtime.copy(session.context, &launch, &to, &from, run)
                                 : runtime.copy_pitched(session.context, &launch, &to, to_pitch,
                                                        &from, from_pitch, run, rows);
  const bool between_devices = to_device != from_device && std::min(to_device, from_device) >= 0;
  if (status == TENON_DECLINED && (rows > 1 || between_devices)) return false;
  const std::string what =
      Join("copying ", rows, " x ", run, " bytes from device ", from_device, " to ", to_device);
  Require(status, what);
  Require(session.Wait(launch), what);
  if (to_device != TENON_HOST_DEVICE) {
    found = session.Download<char>(session.NewLaunch(to_device), target, found.size());
  }
  for (uint64_t row = 0; row < rows; ++row) {
    std::copy_n(&source[5 + row * from_pitch], run, &expected[9 + row * to_pitch]);
  }
  ExpectBytes(found, expected, what + " (-1 is the host), at offset 9 of the target");
  return true;
}

bool CopyEachWay(Session& session, std::initializer_list<uint64_t> runs, uint64_t rows) {
  const TenonLaunch launch = session.NewLaunch();
  bool taken = false;
  for (const uint64_t run : runs) {
    taken |= CopyRows(session, launch, 0, TENON_HOST_DEVICE, run, rows);
    taken |= CopyRows(session, launch, TENON_HOST_DEVICE, 0, run, rows);
    taken |= CopyRows(session, launch, 0, 0, run, rows);
  }
  return taken;
}

void CopiesPitched(Session& session) {
  Need(AllSet(session.runtime->copy_pitched));
  const bool few = CopyEachWay(session, {1, 8, 1000}, 3),
             many = CopyEachWay(session, {4, 99}, 7001);
  Need(few || many, "declined every call");
}

void CopiesBetweenDevices(Session& session) {
  Need(session.device_count > 1, "needs two devices");
  const bool pulled = CopyRows(session, session.NewLaunch(0), 0, 1, 70'001, 1);
  const bool pushed = CopyRows(session, session.NewLaunch(0), 1, 0, 70'001, 1);
  Need(pulled || pushed, "declined every call");
}

}  // namespace

Checks MemoryChecks() {
  return {
      {"driver.starts", Starts},
      {"driver.describes_devices", DescribesDevices},
      {"driver.named_kernels", NamedKernelsHaveSchemas},
      {"memory.allocations_stay_apart", KeepsAllocationsApart},
      {"memory.refuses_too_much_and_says_why", RefusesTooMuch},
      {"memory.release_gives_it_back", ReusesReleasedMemory},
      {"memory.host_addressable", IsHostAddressable},
      {"memory.pinned", PinsMemory},
      {"memory.past_4_gib", ReachesPast4GiB},
      {"copy.any_size_and_offset",
       [](Session& session) { CopyEachWay(session, {0, 1, 4000, 2'800'001}, 1); }},
      {"copy.pitched", CopiesPitched},
      {"copy.between_devices", CopiesBetweenDevices},
  };
}

}  // namespace tenon::conformance
