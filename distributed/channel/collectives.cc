#include "distributed/channel/collectives.h"

#include <algorithm>
#include <utility>

#include "device/driver/interrupt.h"
#include "device/stream/background_work.h"
#include "distributed/transport/dense.h"

namespace tenon {
namespace {

// The channel in whose turn this thread is running callbacks.
thread_local const Collectives* calling_back = nullptr;

Step StepOf(const Request& request, size_t index) {
  Step step = *request.step;
  step.out = request.outputs[index];
  step.in = request.inputs.empty() ? step.out : request.inputs[index];
  return step;
}

bool IsAllToAll(const Request& request) {
  return request.step && request.step->primitive == Primitive::kAllToAll;
}

bool IsNative(const Composer& composer, const Request& request) {
  for (size_t i = 0; request.step && i < request.outputs.size(); ++i) {
    if (!composer.IsNative(StepOf(request, i))) return false;
  }
  return request.step.has_value();
}

}  // namespace

Collectives::Collectives(const GroupStore& store, std::shared_ptr<Watchdog> watchdog,
                         const std::shared_ptr<Transport>& driver, std::shared_ptr<Transport> gloo,
                         c10::Device device, bool compare_calls)
    : store_(store),
      device_(device),
      compare_calls_(compare_calls),
      watchdog_(std::move(watchdog)),
      gloo_(std::move(gloo)),
      transport_(driver ? driver : gloo_),
      transport_chosen_(device.is_cpu() || UseDriver().collectives.create == nullptr) {}

std::shared_ptr<Transport> Collectives::transport() const {
  return OpenTransport(transport_, mutex_, group_);
}

void Collectives::Close() {
  const std::scoped_lock lock(mutex_);
  gloo_ = transport_ = apart_ = nullptr;
}

std::shared_ptr<Job> Collectives::Submit(Request request, c10::Device device, bool async,
                                         std::optional<Milliseconds> timeout) {
  watchdog_->ThrowIfFailed();
  const auto job = std::make_shared<Job>(std::move(request.call), device);
  job->timeout = timeout;
  job->is_barrier = request.is_barrier;
  job->call.may_block = true;
  const TraceOrigin origin = TraceOrigin::Here();
  const auto run_on_this_stream = [&] {
    if (last_asynchronous_) watchdog_->BlockStream(*std::exchange(last_asynchronous_, nullptr));
    const auto traced = Trace(*job, origin);
    return RunCollective(*job, request);
  };
  if (calling_back == this) {
    watchdog_->Start(job, last_run_);
    RunHere(*watchdog_, *job, [&] { watchdog_->Launched(*job, run_on_this_stream()); });
    // A background thread's later waits would not raise its failure.
    watchdog_->WaitNoThrow(*job);
    return job;
  }
  if (!async) {
    job->relied_on = true;
    std::unique_lock lock(mutex_);
    Enqueue(job);
    lock.unlock();
    RunHere(*watchdog_, *job, [&] { InTurn(*job, run_on_this_stream); });
    return job;
  }

  const std::shared_ptr<Event> ready = MarkCurrentStream(device);
  auto run = [this, job, origin, ready](const Request& request) {
    InTurn(*job, [&] {
      const auto relay = UseLeasedStream(streams_, transport()->device());
      const auto own = UseLeasedStream(streams_, job->device);
      BlockCurrentStream(*ready, job->device);
      if (job->call.may_block && !job->device.is_cpu()) {
        WaitForStream(*watchdog_, *CurrentStream(job->device));
      }
      std::ranges::for_each(request.outputs, KeepForCurrentStream);
      std::ranges::for_each(request.inputs, KeepForCurrentStream);
      last_asynchronous_ = job;
      const auto traced = Trace(*job, origin);
      return RunCollective(*job, request);
    });
  };
  std::unique_lock lock(mutex_);
  const Transport* transport = transport_.get();
  if (turn_ > turns_given_ && transport_chosen_ && transport && !transport->device().is_cpu() &&
      (!compare_calls_ || transport->checks_calls()) &&
      (has_run_all_to_all_ || !transport->has_routes() || !IsAllToAll(request)) &&
      IsNative(Composer(*transport_, group_, job->call), request) && InputsAreSound(*job, *ready)) {
    job->call.may_block = false;
    Enqueue(job);
    lock.unlock();
    RunHere(*watchdog_, *job, [&] { run(request); });
    return job;
  }
  for (Tensors* tensors : {&request.outputs, &request.inputs}) {
    for (at::Tensor& tensor : *tensors) tensor = tensor.defined() ? Retain(tensor) : tensor;
  }
  Enqueue(job);
  try {
    Defer([this, job, run, request = std::move(request),
           announced = AnnounceWork(device.index())]() mutable {
      RunInBackground(*watchdog_, *job, [&] { run(Request(std::move(request))); });
    });
  } catch (const c10::Error& error) {
    lock.unlock();
    watchdog_->Abandon(*job, error);
    throw;
  }
  return job;
}

bool Collectives::InputsAreSound(const Job& job, const Event& ready) const {
  const auto sound = [&](const auto& lease) {
    return lease.second.stream().IsSoundFor(transport_.get(), job.caller);
  };
  return ready.IsSoundFor(transport_.get(), job.caller) && std::ranges::all_of(streams_, sound);
}

bool Collectives::CallBackInTurn(const Job& job, const std::function<void()>& callbacks) {
  const std::scoped_lock lock(mutex_);
  if (job.turn == 0 || job.turn != turns_given_) return false;
  // The job is ahead of this task, if it has not ended, so the turn has come when the task runs.
  Defer([this, callbacks, caller = job.caller] {
    // Synchronizing the device must not wait for the calls that are waiting for this turn.
    const BackgroundScope background(caller);
    calling_back = this;
    callbacks();
    calling_back = nullptr;
    PassTurn();
  });
  ++turns_given_;
  return true;
}

void Collectives::Enqueue(const std::shared_ptr<Job>& job) {
  watchdog_->Start(job);
  job->turn = ++turns_given_;
}

void Collectives::Defer(std::function<void()> task) {
  if (!draining_) watchdog_->Spawn([self = shared_from_this()] { self->Drain(); });
  draining_ = true;
  deferred_.push_back(std::move(task));
}

void Collectives::PassTurn() {
  std::unique_lock lock(mutex_);
  ++turn_;
  lock.unlock();
  turn_ended_.notify_all();
}

void Collectives::Drain() {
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
void Collectives::InTurn(Job& job, c10::function_ref<std::shared_ptr<Event>()> run) {
  std::unique_lock lock(mutex_);
  WaitUntil(turn_ended_, lock, [&] { return turn_ == job.turn || watchdog_->failed(); });
  lock.unlock();
  TORCH_CHECK(!watchdog_->failed());
  std::shared_ptr<Event> end = run();
  // The turn goes first, so that a call made after a wait for this one need not be deferred.
  PassTurn();
  watchdog_->Launched(job, std::move(end));
}

std::shared_ptr<Event> Collectives::RunCollective(const Job& job, const Request& request) {
  last_run_ = job.call.sequence;
  std::shared_ptr<Transport> transport = this->transport();
  if (compare_calls_ && !transport->checks_calls()) CompareCalls(*transport, job.call);
  if (!transport_chosen_ && !job.is_barrier) transport = ChooseTransport(*transport, job);
  const bool confuses = carries_messages_ && group_.world > 1 && !transport->Has(TENON_HAS_TAGS) &&
                        !transport->has_routes();
  Composer::Apart apart;
  if (confuses) apart = std::bind_front(&Collectives::ConnectApart, this);
  Composer composer(*transport, group_, job.call, std::move(apart));
  // An empty one may reach no peer.
  has_run_all_to_all_ |= IsAllToAll(request) && request.inputs[0].numel() != 0;
  if (request.has_parts && (compare_calls_ || transport->checks_calls())) {
    composer.CompareParts(request.outputs, request.inputs);
  }
  if (request.compose) request.compose(composer, request.outputs, request.inputs);
  for (size_t i = 0; !request.compose && i < request.outputs.size(); ++i) {
    composer.Run(StepOf(request, i));
  }
  return MarkEnd(job.device, *transport);
}

void Collectives::CompareCalls(Transport& transport, const Call& call) const {
  const std::vector<std::string> calls =
      Composer(transport, group_, call).Share(call.Describe(), 192);
  for (int rank = 1; rank < group_.world; ++rank) {
    TORCH_CHECK(calls[rank] == calls[0], "rank 0 called ", calls[0], ", but rank ", rank,
                " called ", calls[rank], ". Every rank must make the same call.");
  }
}

// The first collective, at which all ranks are present, gives collectives a communicator of their
// own if some rank's tensors are not on the device that the driver was offered.
std::shared_ptr<Transport> Collectives::ChooseTransport(Transport& transport, const Job& job) {
  const auto answers =
      Composer(transport, group_, job.call).Share(job.device == device_ ? "" : "moved", 8);
  std::shared_ptr<Transport> fresh;
  if (std::ranges::count(answers, "moved") != 0) {
    std::string refusal;
    fresh = ConnectDriver(store_.WithPrefix("collectives"), job.device.index(), refusal);
    if (!fresh && transport.device().is_cpu()) {
      fresh = ConnectMachines(store_.WithPrefix("machines"), job.device.index(),
                              OpenTransport(gloo_, mutex_, group_), refusal);
    }
    if (fresh) watchdog_->Watch(fresh);
  }
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(!watchdog_->failed());
  if (fresh) transport_ = fresh;
  carries_messages_ = !fresh;
  transport_chosen_ = true;
  return transport_;
}

// A driver without tags cannot keep a gather's messages apart from the user's. So the first
// collective that is made of messages gets a second communicator for them, or else Gloo.
std::shared_ptr<Transport> Collectives::ConnectApart(Composer& composer) {
  std::unique_lock lock(mutex_);
  if (apart_) return apart_;
  lock.unlock();
  // A rank that is missing here is named. The store would only time out.
  composer.Share("", 1);
  std::string refusal;
  const std::shared_ptr<Transport> fresh =
      ConnectDriver(store_.WithPrefix("apart"), composer.transport().device().index(), refusal);
  if (fresh) watchdog_->Watch(fresh);
  lock.lock();
  TORCH_CHECK(!watchdog_->failed());
  return apart_ = fresh ? fresh : gloo_;
}

}  // namespace tenon
