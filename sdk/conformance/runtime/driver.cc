// The driver's tables, and its description of its devices.
#include <algorithm>
#include <bit>
#include <cctype>
#include <cstring>
#include <set>

#include "sdk/conformance/suites.h"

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
  ExpectRule("growth.size", tables.size >= offsetof(TenonDriver, collectives) + sizeof(void*),
             "TenonDriver's `size` is too small: ", tables.size);
  ExpectRule("driver.name", tables.name != nullptr && IsIdentifier(tables.name),
             "the name is not a C identifier");
  const Under required("driver.required");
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
  ExpectRule("driver.start", session.device_count > 0, "start found no device");
  Remark(Join(tables.name, " ", tables.version != nullptr ? tables.version : "", ", ABI ",
              tables.abi_major, ".", tables.abi_minor, ", ", session.device_count, " device(s)"));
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
    const uint64_t free = session.FreeMemory(device);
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

}  // namespace

Checks DriverChecks() {
  return {
      {"driver.starts", Starts},
      {"driver.describes_devices", DescribesDevices},
      {"driver.named_kernels", NamedKernelsHaveSchemas},
  };
}

}  // namespace tenon::conformance
