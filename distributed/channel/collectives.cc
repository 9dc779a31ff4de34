#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/memory/allocator.h"
#include "device/stream/late_failures.h"
#include "device/stream/trace.h"
#include "distributed/channel/channel.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"

namespace tenon {
namespace {

// The channel in whose turn this thread is running callbacks.
thread_local const Channel* calling_back = nullptr;

std::optional<Stream> CurrentStream(c10::Device device) {
  return device.is_cpu() ? std::nullopt : std::optional(Stream::Current(device.index()));
}

// Makes the leased stream of a tenon device current.
c10::OptionalStreamGuard Use(std::map<c10::DeviceIndex, StreamLease>& streams, c10::Device device) {
  if (device.is_cpu()) return c10::OptionalStreamGuard();
  return c10::OptionalStreamGuard(
      c10::Stream(streams.try_emplace(device.index(), device.index()).first->second.stream()));
}

std::shared_ptr<Event> MarkCurrentStream(c10::Device device) {
  auto event = std::make_shared<Event>();
  if (const auto stream = CurrentStream(device)) event->Record(*stream);
  return event;
}

void Follow(const Event& ready, c10::Device device) {
  if (const auto stream = CurrentStream(device)) ready.Block(*stream);
}

void KeepForCurrentStream(const at::Tensor& tensor) {
  if (!tensor.defined() || !OnTenon(tensor) || tensor.is_sparse()) return;
  RecordStream(tensor.storage().data_ptr(), Stream::Current(tensor.device().index()));
}

// Marks the end of a job's work on the current streams. Null on the CPU, where it is done.
std::shared_ptr<Event> MarkEnd(c10::Device device, const Transport& transport) {
  if (device.is_cpu()) return nullptr;
  if (const auto relay = CurrentStream(transport.device())) CurrentStream(device)->WaitFor(*relay);
  return MarkCurrentStream(device);
}

// For the profiler. Work on CPU tensors is none of the device's.
std::optional<TracedWork> Trace(const Job& job, const TraceOrigin& origin) {
  if (job.device.is_cpu()) return std::nullopt;
  return std::optional<TracedWork>(std::in_place, *CurrentStream(job.device), job.call.name,
                                   WorkKind::kCollective, &origin);
}

Step StepOf(const Request& request, size_t index) {
  Step step = *request.step;
  step.out = request.outputs[index];
  step.in = request.inputs.empty() ? step.out : request.inputs[index];
  return step;
}

bool IsNative(const Composer& composer, const Request& request) {
  for (size_t i = 0; request.step && i < request.outputs.size(); ++i) {
    if (!composer.IsNative(StepOf(request, i))) return false;
  }
  return request.step.has_value();
}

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

Channel::Channel(const Board& board, std::shared_ptr<Transport> driver,
                 std::shared_ptr<Transport> gloo, c10::Device device, bool compare_calls)
    : board_(board),
      device_(device),
      compare_calls_(compare_calls),
      watchdog_(std::make_shared<Watchdog>(board)),
      driver_(std::move(driver)),
      gloo_(std::move(gloo)),
      for_collectives_(driver_ ? driver_ : gloo_),
      settled_(device.is_cpu() || UseDriver().collectives.create == nullptr),
      sent_(group_.world),
      received_(group_.world) {
  if (driver_) watchdog_->Watch(driver_);
  if (gloo_) watchdog_->Watch(gloo_);
}

std::shared_ptr<Transport> Channel::Locked(const std::shared_ptr<Transport>& transport) const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, transport, "Group ", group_.name, " has been closed.");
  return transport;
}

bool Channel::served_by_driver() const { return !Locked(for_collectives_)->device().is_cpu(); }

void Channel::Close(const std::string& reason) {
  watchdog_->Close(reason);
  const std::scoped_lock lock(mutex_);
  driver_ = gloo_ = for_collectives_ = nullptr;
}

void Channel::RunHere(Job& job, c10::function_ref<void()> run) {
  try {
    // Collectives write to parameters, and are no part of any graph.
    const at::AutoDispatchBelowADInplaceOrView guard;
    run();
  } catch (const c10::Error& error) {
    watchdog_->Abandon(job, error);
    watchdog_->ThrowIfFailed();
  } catch (const std::runtime_error& error) {
    watchdog_->Abandon(job, error);
    watchdog_->ThrowIfFailed();
  } catch (const std::exception& interrupt) {
    watchdog_->Abandon(job, interrupt);
    throw;
  }
}

std::function<void()> Channel::Later(const std::shared_ptr<Job>& job, std::function<void()> run) {
  return [self = shared_from_this(), job, run = std::move(run),
          announced = AnnounceWork(job->device.index())]() mutable {
    const BackgroundScope background;
    const at::AutoDispatchBelowADInplaceOrView guard;
    try {
      at::internal::lazy_init_num_threads();
      std::exchange(run, nullptr)();
    } catch (const std::exception& error) {
      self->watchdog_->Abandon(*job, error);
      if (!job->device.is_cpu()) self->watchdog_->RaiseAtNextWait();
    }
    announced.reset();
  };
}

// A background thread's plain wait could take the report of a failure that the user is waiting for.
void Channel::AwaitStream(Stream stream) {
  Event reached;
  reached.Record(stream);
  PollUntil([&] {
    return QueryAndHoldFailure(watchdog_.get(), [&] { return reached.Query(); }) ||
           watchdog_->failed();
  });
  TORCH_CHECK(!watchdog_->failed());
}

// ---- Collectives

std::shared_ptr<Job> Channel::Submit(Request request, c10::Device device, bool async,
                                     std::optional<Milliseconds> timeout) {
  watchdog_->ThrowIfFailed();
  const auto job = std::make_shared<Job>(std::move(request.call), device);
  job->timeout = timeout;
  job->is_barrier = request.is_barrier;
  job->call.may_block = true;
  const TraceOrigin origin = TraceOrigin::Here();
  const auto run_on_this_stream = [&] {
    if (last_asynchronous_) watchdog_->Order(*std::exchange(last_asynchronous_, nullptr));
    const auto traced = Trace(*job, origin);
    return RunCollective(*job, request);
  };
  if (calling_back == this) {
    watchdog_->Start(job, last_run_);
    RunHere(*job, [&] { watchdog_->Launched(*job, run_on_this_stream()); });
    // A background thread's later waits would not raise its failure.
    watchdog_->Outlast(*job);
    return job;
  }
  if (!async) {
    std::unique_lock lock(mutex_);
    Enlist(job);
    lock.unlock();
    RunHere(*job, [&] { InTurn(*job, run_on_this_stream); });
    return job;
  }

  auto run = [this, job, origin, ready = MarkCurrentStream(device)](const Request& request) {
    InTurn(*job, [&] {
      const auto relay = Use(streams_, Locked(for_collectives_)->device());
      const auto own = Use(streams_, job->device);
      Follow(*ready, job->device);
      if (job->call.may_block && !job->device.is_cpu()) AwaitStream(*CurrentStream(job->device));
      std::ranges::for_each(request.outputs, KeepForCurrentStream);
      std::ranges::for_each(request.inputs, KeepForCurrentStream);
      last_asynchronous_ = job;
      const auto traced = Trace(*job, origin);
      return RunCollective(*job, request);
    });
  };
  std::unique_lock lock(mutex_);
  const Transport* transport = for_collectives_.get();
  if (turn_ > turns_given_ && settled_ && transport && !transport->device().is_cpu() &&
      (!compare_calls_ || transport->checks_calls()) &&
      IsNative(Composer(*for_collectives_, group_, job->call), request)) {
    job->call.may_block = false;
    Enlist(job);
    lock.unlock();
    RunHere(*job, [&] { run(request); });
    return job;
  }
  for (Tensors* tensors : {&request.outputs, &request.inputs}) {
    for (at::Tensor& tensor : *tensors) tensor = tensor.defined() ? Retain(tensor) : tensor;
  }
  Enlist(job);
  Defer(Later(job, [run, request = std::move(request)] { run(request); }));
  return job;
}

void Channel::CallBack(const Job& job, std::function<void()> callbacks) {
  const std::scoped_lock lock(mutex_);
  if (job.turn == 0 || job.turn != turns_given_) return watchdog_->Spawn(std::move(callbacks));
  ++turns_given_;
  // The job is ahead of this task, if it has not ended, so the turn has come when the task runs.
  Defer([this, callbacks = std::move(callbacks)] {
    // Synchronizing the device must not wait for the calls that are waiting for this turn.
    const BackgroundScope background;
    calling_back = this;
    callbacks();
    calling_back = nullptr;
    PassTurn();
  });
}

void Channel::Enlist(const std::shared_ptr<Job>& job) {
  job->turn = ++turns_given_;
  watchdog_->Start(job);
}

void Channel::Defer(std::function<void()> task) {
  deferred_.push_back(std::move(task));
  if (!std::exchange(draining_, true)) {
    watchdog_->Spawn([self = shared_from_this()] { self->Drain(); });
  }
}

void Channel::PassTurn() {
  std::unique_lock lock(mutex_);
  ++turn_;
  lock.unlock();
  turn_ended_.notify_all();
}

void Channel::Drain() {
  std::unique_lock lock(mutex_);
  while (!deferred_.empty()) {
    std::function<void()> task = std::move(deferred_.front());
    deferred_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
  draining_ = false;
}

// A turn that throws is never passed on, since the channel has then failed.
void Channel::InTurn(Job& job, c10::function_ref<std::shared_ptr<Event>()> run) {
  std::unique_lock lock(mutex_);
  while (!turn_ended_.wait_for(lock, kWaitSlice,
                               [&] { return turn_ == job.turn || watchdog_->failed(); })) {
    lock.unlock();
    ThrowIfInterrupted();
    lock.lock();
  }
  lock.unlock();
  TORCH_CHECK(!watchdog_->failed());
  std::shared_ptr<Event> end = run();
  // The turn goes first, so that a call made after a wait for this one need not be deferred.
  PassTurn();
  watchdog_->Launched(job, std::move(end));
}

std::shared_ptr<Event> Channel::RunCollective(const Job& job, const Request& request) {
  last_run_ = job.call.sequence;
  std::shared_ptr<Transport> transport = Locked(for_collectives_);
  if (compare_calls_ && !transport->checks_calls()) CompareCalls(*transport, job.call);
  if (!settled_ && !job.is_barrier) transport = Settle(*transport, job);
  Composer composer(*transport, group_, job.call);
  // Gloo ends the process if a message is larger than its receiver expects.
  const bool on_gloo = transport->device().is_cpu();
  if (request.has_parts && (compare_calls_ || transport->checks_calls() || on_gloo)) {
    composer.CompareParts(request.outputs, request.inputs);
  }
  if (request.compose) request.compose(composer, request.outputs, request.inputs);
  for (size_t i = 0; request.step && i < request.outputs.size(); ++i) {
    composer.Run(StepOf(request, i));
  }
  return MarkEnd(job.device, *transport);
}

void Channel::CompareCalls(Transport& transport, const Call& call) const {
  const std::vector<std::string> calls =
      Composer(transport, group_, call).Share(call.Describe(), 192);
  for (int rank = 1; rank < group_.world; ++rank) {
    TORCH_CHECK(calls[rank] == calls[0], "rank 0 called ", calls[0], ", but rank ", rank,
                " called ", calls[rank], ". Every rank must make the same call.");
  }
}

// The first collective, at which all ranks are present, gives collectives a communicator of their
// own if they need it: some rank's tensors are not on the device that the driver was offered, or
// the driver has no tags to keep a gather's messages apart from the user's.
std::shared_ptr<Transport> Channel::Settle(Transport& transport, const Job& job) {
  const auto answers =
      Composer(transport, group_, job.call).Share(job.device == device_ ? "" : "moved", 8);
  std::shared_ptr<Transport> fresh;
  if (std::ranges::count(answers, "moved") != 0 || !transport.Has(TENON_HAS_TAGS)) {
    std::string refusal;
    fresh = ConnectDriver(board_.Within("collectives"), job.device.index(), refusal);
    if (fresh) watchdog_->Watch(fresh);
  }
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!watchdog_->failed());
  if (!fresh && !transport.Has(TENON_HAS_TAGS)) fresh = gloo_;
  if (fresh) for_collectives_ = fresh;
  settled_ = true;
  return for_collectives_;
}

// ---- Sends and receives

std::vector<std::shared_ptr<Job>> Channel::Submit(std::vector<Message> messages) {
  watchdog_->ThrowIfFailed();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Transport> driver = driver_;
  lock.unlock();
  std::vector<std::shared_ptr<Job>> jobs;
  std::vector<Message> for_driver, for_gloo, in_line;
  std::unique_lock counting(counting_);
  const bool line_is_open = open_receives_ != matched_receives_;
  counting.unlock();
  for (Message& message : messages) {
    if (!driver || (message.tag != 0 && !driver->matches_freely())) {
      for_gloo.push_back(std::move(message));
    } else if (!message.is_send && !driver->Has(TENON_HAS_ANY_SOURCE) &&
               (message.peer == TENON_ANY_SOURCE || line_is_open || !in_line.empty())) {
      in_line.push_back(std::move(message));
    } else {
      for_driver.push_back(std::move(message));
    }
  }
  if (!for_driver.empty()) jobs.push_back(StartExchange(driver, std::move(for_driver)));
  if (!for_gloo.empty()) jobs.push_back(StartExchange(Locked(gloo_), std::move(for_gloo)));
  for (const Message& message : in_line) jobs.push_back(StartExchange(driver, {message}));
  return jobs;
}

std::shared_ptr<Job> Channel::StartExchange(const std::shared_ptr<Transport>& transport,
                                            std::vector<Message> messages) {
  const c10::Device device = messages[0].data.device(), relay = transport->device();
  const auto job = std::make_shared<Job>(Describe(messages), device);
  const auto streams = std::make_shared<Streams>();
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
  RunHere(*job, [&] {
    std::vector<std::pair<at::Tensor, at::Tensor>> deliveries;
    for (Message& message : messages) {
      const at::Tensor given = message.data;
      message.data = message.is_send ? Dense(given, relay) : Landing(given, relay);
      if (!message.is_send && !message.data.is_same(given)) {
        deliveries.emplace_back(Retain(given), message.data);
      }
    }
    const auto ready = MarkCurrentStream(device), relayed = MarkCurrentStream(relay);
    const auto relay_guard = Use(*streams, relay);
    const auto own_guard = Use(*streams, device);
    Follow(*ready, device);
    Follow(*relayed, relay);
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
    watchdog_->Spawn(Later(job, [=, this] {
      const auto relay_guard = Use(*streams, relay);
      const auto own_guard = Use(*streams, device);
      const auto traced_here = Trace(*job, origin);
      if (wait) wait();
      if (!device.is_cpu()) AwaitStream(*CurrentStream(device));
      for (const auto& [to, from] : deliveries) to.copy_(from);
      watchdog_->Launched(*job, MarkEnd(device, *transport));
    }));
  });
  return job;
}

// A driver that cannot receive from any source must be told the sender, so senders keep a count of
// their messages on the board.
std::function<void()> Channel::Exchange(Transport& transport, const Call& call,
                                        const std::vector<Message>& messages) {
  if (transport.Has(TENON_HAS_ANY_SOURCE)) return transport.Exchange(call, messages);
  const std::scoped_lock lock(counting_);
  for (const Message& message : messages) {
    const uint64_t count = ++(message.is_send ? sent_ : received_)[message.peer];
    if (message.is_send) board_.Post(SentKey(group_.rank, message.peer), std::to_string(count));
  }
  return transport.Exchange(call, messages);
}

void Channel::ReceiveFromAnySender(Transport& transport, const Call& call, Message message,
                                   uint64_t place) {
  PollUntil([&] {
    TORCH_CHECK(!watchdog_->failed());
    const std::scoped_lock lock(counting_);
    if (place == matched_receives_ && message.peer != TENON_ANY_SOURCE) {
      Exchange(transport, call, {message});
      ++matched_receives_;
    }
    for (int peer = 0; place == matched_receives_ && peer < group_.world; ++peer) {
      const std::optional<std::string> sent = board_.Find(SentKey(peer, group_.rank));
      if (!sent || std::stoull(*sent) <= received_[peer]) continue;
      *std::exchange(message.source, nullptr) = message.peer = peer;
      Exchange(transport, call, {message});
      ++matched_receives_;
    }
    return place < matched_receives_;
  });
}

}  // namespace tenon
