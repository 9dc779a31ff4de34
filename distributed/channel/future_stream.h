// A future marks the end of the current stream, which must therefore wait for the future's work and
// for nothing later. This makes such a stream current.
//
// The jobs of one stream end in order. So if their futures are asked for in that order too, one
// stream can follow them all, and any number of futures can be pending.
#ifndef TENON_DISTRIBUTED_CHANNEL_FUTURE_STREAM_H_
#define TENON_DISTRIBUTED_CHANNEL_FUTURE_STREAM_H_

#include <c10/core/StreamGuard.h>

#include <memory>
#include <optional>
#include <utility>

#include "device/stream/stream.h"

namespace tenon {

class FutureStream {
 public:
  // `job` is the stream of the one job that it will wait for, and when the job was put there.
  FutureStream(c10::Device device, std::optional<std::pair<Stream, Tick>> job);
  FutureStream(const FutureStream&) = delete;
  FutureStream& operator=(const FutureStream&) = delete;
  ~FutureStream();

  // To be held until the work has ended.
  const std::shared_ptr<StreamLease>& lease() const { return lease_; }
  // Whether a future should rather wait for its work's end, after which it holds no stream.
  static bool AreScarce(c10::Device device);

 private:
  const std::optional<std::pair<Stream, Tick>> job_;
  const std::shared_ptr<StreamLease> lease_;
  const c10::StreamGuard guard_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_FUTURE_STREAM_H_
