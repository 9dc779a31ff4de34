// Streams, with CUDA's rules.
//
// A Stream is a value that names a slot in a per-device table. The driver's stream behind a slot is
// made on first use and lives as long as the process. Pool streams are handed out round-robin, so
// two that were asked for apart may be the same; work that must progress alone leases its own.
// Each thread has a current stream for each device, at first the default one.
#ifndef TENON_DEVICE_STREAM_STREAM_H_
#define TENON_DEVICE_STREAM_STREAM_H_

#include <c10/core/Stream.h>

#include <cstdint>

#include "device/driver/loader.h"
#include "device/stream/caller.h"

namespace tenon {

struct History;

// Whether the user named what is waited for, or an operator waits so that it can go on. The first
// is also owed a failure that another thread has raised, as late_failures.h says.
enum class Wait : uint8_t { kExplicit, kImplicit };

class Stream {
 public:
  // Throws unless it is a tenon stream that exists.
  explicit Stream(c10::Stream stream);

  // A negative device means the current one.
  static Stream Current(c10::DeviceIndex device = -1);
  static Stream Default(c10::DeviceIndex device = -1);
  // Lower numbers run first. One outside the device's range is clamped.
  static Stream FromPool(c10::DeviceIndex device, int priority);

  operator c10::Stream() const { return c10::Stream(c10::Stream::UNSAFE, device(), slot_); }
  bool operator==(const Stream&) const = default;

  c10::Device device() const { return {kTenon, device_}; }
  c10::DeviceIndex device_index() const { return device_; }
  c10::StreamId id() const { return slot_; }
  int priority() const;
  uintptr_t native_handle() const;
  TenonStream* handle() const;

  // Makes it this thread's current stream on its device.
  void MakeCurrent() const;
  // These two never throw a failure of the work. Ctrl-C ends Drain.
  bool Query() const;
  void Drain() const;
  // After one of those has seen the work end: throws a failure that is owed to `caller`.
  void ThrowIfSpoiled(Caller caller, Wait wait) const;
  void Synchronize(Wait wait = Wait::kImplicit) const;
  // As Event::IsSoundFor, for its work so far.
  bool IsSoundFor(const void* communicator, Caller caller) const;
  // The calling thread uses memory that this stream filled at that time. Says if it is spoiled.
  bool NoteUse(Tick filled) const;
  // How many failures have spoiled its work.
  uint32_t failures() const;
  // Later work on this stream waits for what `other` has queued so far. The host does not wait.
  void WaitFor(Stream other) const;

 private:
  friend class Event;
  friend class Launch;
  friend class StreamLease;
  Stream(c10::DeviceIndex device, int16_t slot) : device_(device), slot_(slot) {}
  History& history() const;

  c10::DeviceIndex device_;
  int16_t slot_;
};

// Surrounds a driver's call that puts work on a stream.
class Launch {
 public:
  // `communicator` identifies the one whose work it is, if any.
  Launch(Stream stream, const char* label, uint64_t flags = 0, const void* communicator = nullptr);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  const TenonLaunch* get() const { return &launch_; }

 private:
  const TenonLaunch launch_;
  History& history_;
  const void* const communicator_;
};

// A stream that nothing else is given while the lease lasts. Work left on it stays queued.
class StreamLease {
 public:
  explicit StreamLease(c10::DeviceIndex device);
  StreamLease(const StreamLease&) = delete;
  StreamLease& operator=(const StreamLease&) = delete;
  ~StreamLease();

  Stream stream() const { return stream_; }
  // How many more the device can give.
  static int Available(c10::DeviceIndex device);

 private:
  Stream stream_;
};

// These wait for every stream of the device. Only the second throws a failure.
void DrainDevice(c10::DeviceIndex device);
void SynchronizeDevice(c10::DeviceIndex device);

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_STREAM_H_
