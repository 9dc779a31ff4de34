#include "distributed/channel/point_to_point.h"

#include <algorithm>
#include <utility>

#include "distributed/channel/run_job.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"

namespace tenon {
namespace {

std::string SentKey(int from, int to) { return c10::str("sent/", from, "/", to); }

Call Describe(const std::vector<Message>& messages) {
  if (messages.size() > 1)
    return {"batch_isend_irecv", c10::str("of ", messages.size(), " messages")};
  const Message& only = messages[0];
  const std::string peer = only.peer == TENON_ANY_SOURCE ? "any rank" : NameRanks({only.peer});
  return {only.is_send ? "send" : "recv", "of " + std::to_string(only.data.nbytes()) + " bytes " +
                                              (only.is_send ? "to " : "from ") + peer +
                                              " with tag " + std::to_string(only.tag)};
}

}  // namespace

void PointToPoint::Close() {
  const std::scoped_lock lock(mutex_);
  driver_ = gloo_ = nullptr;
}

std::vector<std::shared_ptr<Job>> PointToPoint::Submit(std::vector<Message> messages) {
  watchdog_->ThrowIfFailed();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> driver = driver_;
  lock.unlock();
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<Message> for_driver, for_gloo, in_order;
  std::unique_lock counting(counting_);
  const bool any_are_waiting = open_receives_ != matched_receives_;
  counting.unlock();
  for (Message& message : messages) {
    if (!driver || (message.tag != 0 && !driver->matches_freely())) {
      for_gloo.push_back(std::move(message));
    } else if (!message.is_send && !driver->Has(TENON_HAS_ANY_SOURCE) &&
               (message.peer == TENON_ANY_SOURCE || any_are_waiting || !in_order.empty())) {
      in_order.push_back(std::move(message));
    } else {
      for_driver.push_back(std::move(message));
    }
  }
  if (!for_driver.empty()) jobs.push_back(StartExchange(driver, std::move(for_driver)));
  if (!for_gloo.empty())
    jobs.push_back(StartExchange(OpenTransport(gloo_, mutex_, group_), std::move(for_gloo)));
  for (const Message& message : in_order) jobs.push_back(StartExchange(driver, {message}));
  return jobs;
}

std::shared_ptr<Job> PointToPoint::StartExchange(const std::shared_ptr<Transport>& transport,
                                                 std::vector<Message> messages) {
  const c10::Device device = messages[0].data.device(), relay = transport->device();
  const auto job = std::make_shared<Job>(Describe(messages), device);
  const auto streams = std::make_shared<LeasedStreams>();
  job->kept.push_back(streams);
  for (int rank = 0; rank < group_.world; ++rank) {
    const auto involves = [&](const Message& m) {
      return m.peer == rank || m.peer == TENON_ANY_SOURCE;
    };
    if (rank != group_.rank && std::ranges::any_of(messages, involves)) job->peers.push_back(rank);
  }
  const bool from_any = messages[0].peer == TENON_ANY_SOURCE;
  if (!messages[0].is_send) job->source = messages[0].peer;
  if (from_any) messages[0].source = &job->source;
  watchdog_->Start(job);
  RunHere(*watchdog_, *job, [&] {
    std::vector<std::pair<at::Tensor, at::Tensor>> deliveries;
    for (Message& message : messages) {
      const at::Tensor given = message.data;
      message.data = message.is_send ? Dense(given, relay) : DenseOutput(given, relay);
      if (!message.is_send && !message.data.is_same(given)) {
        deliveries.emplace_back(Retain(given), message.data);
      }
    }
    const auto ready = MarkCurrentStream(device), relayed = MarkCurrentStream(relay);
    const auto relay_guard = UseLeasedStream(*streams, relay);
    const auto own_guard = UseLeasedStream(*streams, device);
    BlockCurrentStream(*ready, device);
    BlockCurrentStream(*relayed, relay);
    for (const Message& message : messages) KeepForCurrentStream(message.data);
    for (const auto& delivery : deliveries) KeepForCurrentStream(delivery.first);

    const TraceOrigin origin = TraceOrigin::Here();
    auto traced = Trace(*job, origin);
    std::function<void()> wait;
    // A receive that names its sender must not overtake one that has yet to find its own.
    std::unique_lock counting(counting_);
    if (messages.size() == 1 && !messages[0].is_send && !transport->Has(TENON_HAS_ANY_SOURCE) &&
        (from_any || open_receives_ != matched_receives_)) {
      const uint64_t place = open_receives_++;
      counting.unlock();
      messages[0].data = Retain(messages[0].data);
      wait = [this, transport, job, message = messages[0], place] {
        ReceiveFromAnySender(*transport, job->call, message, place);
      };
    } else {
      counting.unlock();
      wait = Exchange(*transport, job->call, messages);
    }
    if (!wait && deliveries.empty()) return watchdog_->Launched(*job, MarkEnd(device, *transport));
    if (traced) traced->Drop();
    watchdog_->Spawn(BackgroundTask(watchdog_, job, [=, this, self = shared_from_this()] {
      const auto relay_guard = UseLeasedStream(*streams, relay);
      const auto own_guard = UseLeasedStream(*streams, device);
      const auto traced_here = Trace(*job, origin);
      if (wait) wait();
      if (!device.is_cpu()) WaitForStream(*watchdog_, *CurrentStream(device));
      for (const auto& [to, from] : deliveries) to.copy_(from);
      watchdog_->Launched(*job, MarkEnd(device, *transport));
    }));
  });
  return job;
}

// A driver that cannot receive from any source must be told the sender, so senders keep a count of
// their messages in the store.
std::function<void()> PointToPoint::Exchange(Transport& transport, const Call& call,
                                             const std::vector<Message>& messages) {
  if (transport.Has(TENON_HAS_ANY_SOURCE)) return transport.Exchange(call, messages);
  const std::scoped_lock lock(counting_);
  for (const Message& message : messages) {
    const uint64_t count = ++(message.is_send ? sent_ : received_)[message.peer];
    if (message.is_send) store_.TrySet(SentKey(group_.rank, message.peer), std::to_string(count));
  }
  return transport.Exchange(call, messages);
}

void PointToPoint::ReceiveFromAnySender(Transport& transport, const Call& call, Message message,
                                        uint64_t place) {
  PollUntil([&] {
    TORCH_CHECK(!watchdog_->failed());
    const std::scoped_lock lock(counting_);
    if (place == matched_receives_ && message.peer != TENON_ANY_SOURCE) {
      Exchange(transport, call, {message});
      ++matched_receives_;
    }
    for (int peer = 0; place == matched_receives_ && peer < group_.world; ++peer) {
      const std::optional<std::string> sent = store_.Find(SentKey(peer, group_.rank));
      if (!sent || std::stoull(*sent) <= received_[peer]) continue;
      *std::exchange(message.source, nullptr) = message.peer = peer;
      Exchange(transport, call, {message});
      ++matched_receives_;
    }
    return place < matched_receives_;
  });
}

}  // namespace tenon
