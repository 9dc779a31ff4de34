// Events, with CUDA's rules.
#ifndef TENON_DEVICE_STREAM_EVENT_H_
#define TENON_DEVICE_STREAM_EVENT_H_

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>

#include "device/stream/stream.h"

namespace tenon {

struct Coverage;

// It belongs to the device of its first record, and until then counts as complete.
class Event {
 public:
  enum class Timing { kOff, kOn };

  explicit Event(Timing timing = Timing::kOff) : timing_(timing) {}
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;

  void Record(Stream stream);
  // Later work on `stream` waits for the latest record. The host does not wait.
  void Block(Stream stream) const;
  // That of the latest record.
  std::optional<Stream> stream() const;

  // These three never throw a failure of the work. Ctrl-C ends Drain.
  bool Query() const { return WaitAtMost({}); }
  bool WaitAtMost(std::chrono::nanoseconds timeout) const;
  void Drain() const;
  // After one of those has seen the work end: throws a failure that is owed to `caller`.
  void ThrowIfSpoiled(Caller caller, Wait wait) const;
  void Synchronize(Wait wait = Wait::kImplicit) const;
  double MillisecondsUntil(const Event& end) const;

  // Whether its work can be an input of the communicator: it has ended or is the communicator's
  // own, which tells the peers of its failures, and no failure of it is owed to `caller`.
  bool IsSoundFor(const void* communicator, Caller caller) const;
  // Whether any known failure has spoiled its work.
  bool IsSpoiled() const;
  // For failures that arose on its own stream. The calling thread has learned of them another way;
  // or they were asked for, and nobody wants the results.
  void AcknowledgeFailures() const;
  void ForgetFailures() const;

 private:
  std::shared_ptr<const Coverage> latest() const;

  Timing timing_;
  mutable std::mutex mutex_;
  std::optional<Stream> stream_;
  std::shared_ptr<const Coverage> latest_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_EVENT_H_
