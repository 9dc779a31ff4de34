#include "distributed/channel/future_stream.h"

#include <mutex>
#include <unordered_map>

namespace tenon {
namespace {

constexpr int kSpareStreams = 256;

struct Follower {
  std::weak_ptr<StreamLease> lease;
  Tick last_job = 0;
};

struct State {
  std::mutex mutex;
  // By the stream that each follows. One that is in use is taken out.
  std::unordered_map<c10::Stream, Follower> followers;
};

State& state = *new State;

std::shared_ptr<StreamLease> LeaseFor(c10::Device device,
                                      const std::optional<std::pair<Stream, Tick>>& job) {
  if (job) {
    const std::scoped_lock lock(state.mutex);
    Follower& follower = state.followers[job->first];
    if (follower.last_job <= job->second) {
      if (auto lease = std::exchange(follower.lease, {}).lock()) return lease;
    }
  }
  return std::make_shared<StreamLease>(device.index());
}

}  // namespace

FutureStream::FutureStream(c10::Device device, std::optional<std::pair<Stream, Tick>> job)
    : job_(std::move(job)), lease_(LeaseFor(device, job_)), guard_(lease_->stream()) {}

FutureStream::~FutureStream() {
  if (!job_) return;
  const std::scoped_lock lock(state.mutex);
  state.followers[job_->first] = {lease_, job_->second};
}

bool FutureStream::AreScarce(c10::Device device) {
  return StreamLease::Available(device.index()) < kSpareStreams;
}

}  // namespace tenon
