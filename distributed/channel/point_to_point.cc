#include "distributed/channel/point_to_point.h"

#include <algorithm>
#include <functional>
#include <stdexcept>
#include <utility>

#include "device/stream/background_work.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;

// A notice is a count of messages, above two bits that ask the peer to open its end of a route.
// Both only grow, so the latest says all.
constexpr uint64_t kOpenToReceive = 1, kOpenToSend = 2, kOneMessage = 4;

Call Describe(const std::vector<Message>& messages) {
  if (messages.size() > 1)
    return {"batch_isend_irecv", c10::str("of ", messages.size(), " messages")};
  const Message& only = messages[0];
  const std::string peer = only.peer == TENON_ANY_SOURCE ? "any rank" : NameRanks({only.peer});
  return {only.is_send ? "send" : "recv", "of " + std::to_string(only.data.nbytes()) + " bytes " +
                                              (only.is_send ? "to " : "from ") + peer +
                                              " with tag " + std::to_string(only.tag)};
}

std::vector<int> PeersOf(const std::vector<Message>& messages, const Membership& group) {
  std::vector<int> peers;
  for (int rank = 0; rank < group.world; ++rank) {
    const auto involves = [&](auto& each) {
      return each.peer == rank || each.peer == TENON_ANY_SOURCE;
    };
    if (rank != group.rank && std::ranges::any_of(messages, involves)) peers.push_back(rank);
  }
  return peers;
}

// For a post that outlives its call.
void Keep(Post& post) {
  for (Message& message : post.messages) message.data = Retain(message.data);
  if (!post.job->device.is_cpu()) post.announced = AnnounceWork(post.job->device.index());
}

bool Sends(const Post& post) { return std::ranges::any_of(post.messages, &Message::is_send); }

}  // namespace

PointToPoint::PointToPoint(Membership group, std::shared_ptr<Watchdog> watchdog,
                           std::shared_ptr<Transport> driver, std::shared_ptr<Transport> gloo)
    : group_(std::move(group)),
      watchdog_(std::move(watchdog)),
      driver_(std::move(driver)),
      gloo_(std::move(gloo)),
      queue_(*watchdog_, std::bind_front(&PointToPoint::StartOnDriver, this)),
      sent_(group_.world),
      received_(group_.world),
      announced_(group_.world),
      told_(group_.world) {}

void PointToPoint::Open() {
  if (!driver_ || driver_->Has(TENON_HAS_ANY_SOURCE) || group_.world == 1) return;
  gloo_->Listen([weak = weak_from_this()](int peer, uint64_t notice) {
    const auto self = weak.lock();
    if (!self) return;
    const std::scoped_lock lock(self->mutex_);
    self->Hear(peer, notice);
  });
}

void PointToPoint::Tell(int peer, uint64_t messages, uint64_t requests) {
  uint64_t& told = told_[peer];
  const uint64_t notice =
      std::max(told / kOneMessage, messages) * kOneMessage | told % kOneMessage | requests;
  if (std::exchange(told, notice) != notice) gloo_->Notify(peer, notice);
}

void PointToPoint::Hear(int peer, uint64_t notice) {
  announced_[peer] = std::max(announced_[peer], notice / kOneMessage);
  if (watchdog_->failed()) return;
  if ((notice & kOpenToReceive) != 0) routes_.AddErrand(false, peer);
  if ((notice & kOpenToSend) != 0) routes_.AddErrand(true, peer);
  try {
    if (pumping_ || routes_.has_errands()) WakePump();
  } catch (const c10::Error& error) {
    driver_->Abort(error.msg());
  }
}

void PointToPoint::Close() {
  std::unique_lock lock(mutex_);
  // They go after the lock, which Gloo's thread may be waiting for.
  const std::pair transports(std::move(driver_), std::move(gloo_));
  lock.unlock();
}

std::vector<std::shared_ptr<Job>> PointToPoint::Submit(std::vector<Message> messages) {
  watchdog_->ThrowIfFailed();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> driver = driver_;
  std::vector<Message> for_driver, for_gloo;
  for (Message& message : messages) {
    const bool on_driver = driver && (message.tag == 0 || driver->matches_freely());
    (on_driver ? for_driver : for_gloo).push_back(std::move(message));
  }
  // One message that must wait would hold up the rest of its batch.
  const auto waits = [&](auto& each) {
    return each.peer == TENON_ANY_SOURCE || queue_.IsCrowded(each);
  };
  const bool apart = for_driver.size() > 1 && std::ranges::any_of(for_driver, waits);
  lock.unlock();
  std::vector<std::shared_ptr<Job>> jobs;
  if (apart) {
    for (const Message& message : for_driver) jobs.push_back(Start(driver, {message}));
  } else if (!for_driver.empty()) {
    jobs.push_back(Start(driver, std::move(for_driver)));
  }
  if (!for_gloo.empty()) {
    jobs.push_back(Start(OpenTransport(gloo_, mutex_, group_), std::move(for_gloo)));
  }
  return jobs;
}

std::shared_ptr<Job> PointToPoint::Start(const std::shared_ptr<Transport>& transport,
                                         std::vector<Message> messages) {
  const c10::Device device = messages[0].data.device(), relay = transport->device();
  const auto job = std::make_shared<Job>(Describe(messages), device);
  job->peers = PeersOf(messages, group_);
  if (!messages[0].is_send) job->source = messages[0].peer;
  if (messages[0].peer == TENON_ANY_SOURCE) messages[0].source = &job->source;
  const auto post = std::make_shared<Post>(job, std::move(messages));
  watchdog_->Start(job);
  RunHere(*watchdog_, *job, [&] {
    for (Message& message : post->messages) {
      const at::Tensor given = message.data;
      message.data = message.is_send ? Dense(given, relay) : DenseOutput(given, relay);
      if (!message.is_send && !message.data.is_same(given)) {
        post->deliveries.emplace_back(Retain(given), Retain(message.data));
      }
    }
    post->origin = TraceOrigin::Here();
    post->ready = MarkCurrentStream(device);
    if (relay.is_cpu()) return StartOnGloo(*transport, post);
    post->relayed = relay == device ? post->ready : MarkCurrentStream(relay);
    const std::scoped_lock lock(mutex_);
    Enqueue(post);
  });
  return job;
}

void PointToPoint::StartOnGloo(Transport& gloo, const PostPtr& post) {
  Keep(*post);
  post->traced = TraceAside(*post->job, post->origin);
  gloo.Post(std::move(post->messages), [self = shared_from_this(), post] {
    post->traced = nullptr;
    RunInBackground(*self->watchdog_, *post->job, [&] {
      TORCH_CHECK(!self->watchdog_->CheckLinks(*post->job));
      if (post->deliveries.empty()) return self->watchdog_->Launched(*post->job, nullptr);
      const std::scoped_lock lock(self->mutex_);
      self->WakePump();
      self->arrivals_.push_back({post, post->ready});
    });
  });
}

void PointToPoint::Enqueue(const PostPtr& post) {
  TORCH_CHECK(!watchdog_->failed());
  const c10::Stream stream = Stream::Current(driver_->device().index());
  post->cleared = !uncleared_.contains(stream) &&
                  (!Sends(*post) || post->relayed->IsSoundFor(driver_.get(), post->job->caller));
  queue_.Add(post);
  if (queue_.TryStart(post)) return;
  try {
    WakePump();
  } catch (const c10::Error&) {
    queue_.Clear();
    throw;
  }
  Keep(*post);
  post->job->hurry = [weak = weak_from_this(), queued = std::weak_ptr(post)] {
    const auto self = queued.expired() ? nullptr : weak.lock();
    if (!self) return;
    const std::scoped_lock lock(self->mutex_);
    if (const PostPtr post = queued.lock()) self->queue_.Hurry(*post);
    if (self->pumping_) self->WakePump();
  };
  if (post->cleared) return;
  post->imminent = AnnounceImminentMessage();
  uncleared_[stream].push_back(post);
}

bool PointToPoint::FindSender(Post& post) {
  Message& message = post.messages[0];
  if (message.peer != TENON_ANY_SOURCE || driver_->Has(TENON_HAS_ANY_SOURCE)) return true;
  for (int peer = 0; peer < group_.world; ++peer) {
    if (announced_[peer] <= received_[peer]) continue;
    *std::exchange(message.source, nullptr) = message.peer = peer;
    return true;
  }
  return false;
}

// A lone message waits for the peer's, which opens the other end, and so stays off the device for
// now. But the peer may be waiting for what that holds up, and is then asked to open at once.
bool PointToPoint::RoutesAreOpen(const Post& post) {
  if (!driver_->has_routes()) return true;
  bool all = true;
  for (const Message& each : post.messages) {
    if (routes_.Open(*driver_, *gloo_, each.is_send, each.peer)) continue;
    all = false;
    const uint64_t request = each.is_send ? kOpenToReceive : kOpenToSend;
    // A receive from any source opens no route until it hears of a first message.
    Tell(each.peer, each.is_send ? 1 : 0, queue_.HoldsUpMore(post) ? request : 0);
  }
  return all;
}

bool PointToPoint::StartOnDriver(const PostPtr& post, LeasedStreams& streams) {
  if (watchdog_->failed() || !FindSender(*post)) return false;
  Job& job = *post->job;
  bool held = false;
  RunInBackground(*watchdog_, job, [&] {
    held = !RoutesAreOpen(*post);
    if (held) return;
    const auto relay_guard = UseLeasedStream(streams, driver_->device());
    const auto own_guard = UseLeasedStream(streams, job.device);
    BlockCurrentStream(*post->relayed, driver_->device());
    if (post->ready != post->relayed) BlockCurrentStream(*post->ready, job.device);
    const std::vector<Message> messages = std::move(post->messages);
    for (const Message& message : messages) KeepForCurrentStream(message.data);
    {
      const auto traced = Trace(job, post->origin);
      driver_->Exchange(job.call, messages);
    }
    for (const Message& message : messages) {
      if (driver_->Has(TENON_HAS_ANY_SOURCE)) break;
      const uint64_t count = ++(message.is_send ? sent_ : received_)[message.peer];
      if (message.is_send) Tell(message.peer, count, 0);
    }
    std::shared_ptr<Event> end = MarkEnd(job.device, *driver_);
    if (post->deliveries.empty()) return watchdog_->Launched(job, std::move(end));
    WakePump();
    if (!post->announced) post->announced = AnnounceWork(job.device.index());
    arrivals_.push_back({post, std::move(end)});
  });
  return !held;
}

void PointToPoint::WakePump() {
  if (!pumping_) watchdog_->Spawn([self = shared_from_this()] { self->Pump(); });
  pumping_ = woken_ = true;
  wanted_.notify_one();
}

void PointToPoint::Pump() {
  std::unique_lock lock(mutex_);
  Job::Clock::time_point moved_at = Job::Clock::now();
  while (!queue_.empty() || !arrivals_.empty() || routes_.has_errands()) {
    if (watchdog_->failed()) {
      FailAll(lock);
      continue;
    }
    if (routes_.has_errands()) routes_.RunErrands(*driver_, *gloo_);
    bool moved = std::exchange(woken_, false);
    moved |= ClearInputs();
    moved |= queue_.Advance();
    moved |= Deliver(lock);
    if (moved) moved_at = Job::Clock::now();
    if (uncleared_.empty()) {
      wanted_.wait_for(lock, PauseAfter(Job::Clock::now() - moved_at), [&] { return woken_; });
    } else {
      // A send should follow its data closely, and nothing can wake this wait.
      const std::shared_ptr<Event> next = uncleared_.begin()->second.front()->relayed;
      lock.unlock();
      next->WaitAtMost(1ms);
      lock.lock();
    }
  }
  uncleared_.clear();
  pumping_ = false;
}

bool PointToPoint::ClearInputs() {
  bool moved = false;
  for (auto& [stream, posts] : uncleared_) {
    for (; !posts.empty(); posts.pop_front()) {
      const PostPtr& post = posts.front();
      if (Sends(*post) && !post->relayed->IsSoundFor(driver_.get(), post->job->caller)) {
        if (!post->relayed->Query()) break;
        RunInBackground(*watchdog_, *post->job,
                        [&] { post->relayed->ThrowIfSpoiled(post->job->caller, Wait::kImplicit); });
      }
      moved = post->cleared = true;
      queue_.TryStart(post);
      post->imminent = nullptr;
    }
  }
  std::erase_if(uncleared_, [](const auto& entry) { return entry.second.empty(); });
  return moved;
}

bool PointToPoint::Deliver(std::unique_lock<std::mutex>& lock) {
  std::vector<Arrival> arrived;
  arrivals_.remove_if([&](const Arrival& each) {
    if (each.transferred->Query()) arrived.push_back(each);
    return !arrived.empty() && arrived.back().post == each.post;
  });
  if (arrived.empty()) return false;
  lock.unlock();
  for (const auto& [post, transferred] : std::exchange(arrived, {})) {
    Job& job = *post->job;
    RunInBackground(*watchdog_, job, [&] {
      TORCH_CHECK(!watchdog_->CheckLinks(job));
      // Not the lane's streams, on which later messages may be waiting for their peer.
      LeasedStreams streams;
      const auto relay_guard = UseLeasedStream(streams, post->deliveries[0].second.device());
      const auto own_guard = UseLeasedStream(streams, job.device);
      BlockCurrentStream(*transferred, job.device);
      for (const auto& [to, from] : post->deliveries) {
        KeepForCurrentStream(to);
        KeepForCurrentStream(from);
        to.copy_(from);
      }
      watchdog_->Launched(job, MarkCurrentStream(job.device));
    });
  }
  lock.lock();
  return true;
}

void PointToPoint::FailAll(std::unique_lock<std::mutex>& lock) {
  std::vector<PostPtr> posts = queue_.Clear();
  uncleared_.clear();
  routes_.DropErrands();
  const std::list<Arrival> arrivals = std::exchange(arrivals_, {});
  lock.unlock();
  const std::runtime_error cause("the group has failed");
  for (const PostPtr& post : std::exchange(posts, {})) {
    watchdog_->AbandonInBackground(*post->job, cause);
  }
  for (const auto& [post, transferred] : arrivals) {
    if (post->relayed) {
      // It is on a stream, which has the failure to report.
      watchdog_->Launched(*post->job, transferred);
    } else {
      watchdog_->AbandonInBackground(*post->job, cause);
    }
  }
  lock.lock();
}

}  // namespace tenon
