// Copies: to and from the host, pitched, and between devices.
#include <algorithm>

#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

// Copies `rows` runs between the host and devices, at odd offsets. Returns false if it is declined.
bool CopyRows(Session& session, const TenonLaunch& launch, int32_t to_device, int32_t from_device,
              uint64_t run, uint64_t rows) {
  const uint64_t from_pitch = run + 3, to_pitch = run + 8;
  const Bytes source = RandomBytes(run, 5 + rows * from_pitch);
  Bytes expected = RandomBytes(run + 1, 9 + rows * to_pitch), found = expected;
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
  Need(session.runtime->copy_pitched != nullptr);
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

Checks CopyChecks() {
  return {
      {"copy.any_size_and_offset",
       [](Session& session) { CopyEachWay(session, {0, 1, 4000, 2'800'001}, 1); }},
      {"copy.pitched", CopiesPitched},
      {"copy.between_devices", CopiesBetweenDevices},
  };
}

}  // namespace tenon::conformance
