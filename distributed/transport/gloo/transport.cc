// Gloo as a transport. It uses only Gloo's sends and receives: Gloo's own collectives cannot be
// aborted, do not notice ranks that disagree, and round 16-bit sums at every rank.
#include "distributed/transport/transport.h"

#include <c10/util/ScopeExit.h>
#include <sched.h>

#include <utility>

#include "device/driver/errors.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"
#include "distributed/transport/gloo/algorithms.h"
#include "distributed/transport/gloo/mailbox.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;

// At the end, the time for the last frames to leave, and then for the sockets to close.
constexpr Milliseconds kDrainTimeout = 1s, kCloseTimeout = 2s;

// Gloo's network thread spins while another thread holds a connection's lock, as each does while
// it writes. That write wakes the peer's network thread. If this preempts the writer, two ranks on
// one machine can spin for a whole time slice, which turns 0.1 ms into 3 ms. A thread with the
// policy SCHED_BATCH has its usual share of the CPU but preempts none, and Gloo's inherits it.
std::shared_ptr<c10d::Backend> MakeWithoutPreemption(
    c10::function_ref<std::shared_ptr<c10d::Backend>()> make) {
  const sched_param none = {};
  const bool changed =
      sched_getscheduler(0) == SCHED_OTHER && sched_setscheduler(0, SCHED_BATCH, &none) == 0;
  const auto restore = c10::make_scope_exit([&] {
    if (changed) sched_setscheduler(0, SCHED_OTHER, &none);
  });
  return make();
}

// Gives the tensors of one call as regions.
class Locator {
 public:
  Region operator()(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) return {};
    const Place place = PlaceOf(tensor);
    if (tensor.is_cpu() || !UseDriver().host_addressable) return {place, tensor.nbytes()};
    if (!std::exchange(stream_is_idle_, true)) Stream::Current(place.device.index()).Synchronize();
    return Region::OnHost(place.address, tensor.nbytes());
  }

  Regions operator()(at::TensorList tensors) {
    Regions regions;
    for (const at::Tensor& tensor : tensors) regions.push_back((*this)(tensor));
    return regions;
  }

 private:
  bool stream_is_idle_ = false;
};

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(std::shared_ptr<c10d::Backend> gloo)
      : Transport(c10::kCPU, TENON_HAS_TAGS | TENON_HAS_ANY_SOURCE),
        wire_(std::make_shared<Wire>(std::move(gloo))),
        algorithms_(*wire_),
        mailbox_(Mailbox::Open(wire_)) {}

  // NOLINTNEXTLINE(bugprone-exception-escape): only if a few bytes cannot be allocated.
  ~GlooTransport() override {
    const auto close = [wire = wire_, mailbox = mailbox_] {
      if (!wire->OnOwnThread()) mailbox->Drain(kDrainTimeout);
      wire->Close("the group was closed");
      if (!wire->OnOwnThread()) wire->AwaitThreads(kCloseTimeout);
    };
    try {
      // A callback may hold the last reference, and the wire's threads cannot wait for themselves.
      wire_->OnOwnThread() ? Spawn(close) : close();
    } catch (const std::exception&) {
      close();
    }
  }

  void Abort(const std::string& reason) override { wire_->Close(reason); }
  std::optional<std::string> Failure() const override { return wire_->Failure(); }
  bool found_mismatch() const override { return wire_->mismatched(); }

  bool takes_lists() const override { return true; }
  bool Offers(Primitive /*primitive*/, c10::ScalarType /*dtype*/,
              int32_t /*reduction*/) const override {
    return true;
  }

  void Run(const Call& call, const Step& step) override {
    Locator locate;
    const Region out = locate(step.out), in = locate(step.in);
    const Intent intent = IntentOf(call, step.in, step.reduction);
    const auto fold = [&] { return Fold::For(step.in.scalar_type(), step.reduction.op); };
    const auto split = [&](const Region& whole) { return algorithms_.Split(whole, 1); };
    Collectively([&] {
      switch (step.primitive) {
        case Primitive::kAllReduce:
          return algorithms_.AllReduce(intent, fold(), out, in);
        case Primitive::kReduceScatter:
          return algorithms_.ReduceScatter(intent, fold(), out, split(in));
        case Primitive::kAllGather:
          return algorithms_.AllToAll(intent, split(out), Regions(wire_->world(), in));
        case Primitive::kBroadcast:
          return algorithms_.Broadcast(intent, out, step.root);
        case Primitive::kAllToAll:
          return algorithms_.AllToAll(intent, split(out), split(in));
      }
    });
  }

  void RunLists(const Call& call, at::TensorList outs, at::TensorList ins,
                Reduction reduction) override {
    Locator locate;
    const Regions targets = locate(outs), sources = locate(ins);
    const int rank = wire_->rank();
    const auto output = std::ranges::find_if(outs, &at::Tensor::defined);
    const at::Tensor& sample =
        output != outs.end() ? *output : *std::ranges::find_if(ins, &at::Tensor::defined);
    const Intent intent = IntentOf(call, sample, reduction);
    Collectively([&] {
      if (reduction.op == 0) return algorithms_.AllToAll(intent, targets, sources);
      algorithms_.ReduceScatter(intent, Fold::For(sample.scalar_type(), reduction.op),
                                targets[rank], sources);
    });
  }

  void ReduceFrom(const Call& call, const std::vector<int>& senders, const at::Tensor& out,
                  at::TensorList ins, Reduction reduction) override {
    Locator locate;
    const Region target = locate(out);
    const Regions sources = locate(ins);
    Regions expected(wire_->world());
    for (const int sender : senders) expected[sender] = sources[wire_->rank()];
    Collectively([&] {
      algorithms_.ReduceScatter(IntentOf(call, out, reduction),
                                Fold::For(out.scalar_type(), reduction.op), target, sources,
                                expected);
    });
  }

  void Post(std::vector<Message> messages, std::function<void()> done) override {
    struct Batch {
      std::vector<Message> messages;
      std::optional<Wire::Ticks> ticks = std::nullopt;
    };
    const auto batch = std::make_shared<Batch>(std::move(messages));
    const auto completion = std::make_shared<Completion>([batch, done = std::move(done)] {
      batch->messages.clear();
      done();
    });
    try {
      batch->ticks.emplace(*wire_);
      std::vector<Letter> letters;
      for (const auto& [is_send, peer, tag, data, source] : batch->messages) {
        const std::span bytes(static_cast<char*>(PlaceOf(data).address), data.nbytes());
        letters.push_back({is_send, peer, tag, bytes, source, completion});
      }
      mailbox_->Post(std::move(letters));
    } catch (const std::exception& error) {
      wire_->Fail(MessageOf(error));
    }
  }

  void Listen(Mailbox::OnNotice on_notice) override { mailbox_->Listen(std::move(on_notice)); }
  void Notify(int peer, uint64_t count) override { mailbox_->Notify(peer, count); }

 private:
  static Intent IntentOf(const Call& call, const at::Tensor& sample, Reduction reduction) {
    return {.call = call.Describe(), .item_size = sample.itemsize(), .factor = reduction.factor};
  }

  void Collectively(c10::function_ref<void()> run) {
    wire_->ThrowIfFailed();
    std::optional<Wire::Ticks> ticks;
    if (wire_->world() > 1) ticks.emplace(*wire_);
    try {
      run();
    } catch (const PeerLost& lost) {
      wire_->Fail(lost.what());
      wire_->ThrowIfFailed();
    }
  }

  const std::shared_ptr<Wire> wire_;
  Algorithms algorithms_;
  const std::shared_ptr<Mailbox> mailbox_;
};

}  // namespace

std::shared_ptr<Transport> ConnectGloo(c10::function_ref<std::shared_ptr<c10d::Backend>()> make) {
  return std::make_shared<GlooTransport>(MakeWithoutPreemption(make));
}

}  // namespace tenon
