// Gloo as a transport. It uses only Gloo's sends and receives: Gloo's own collectives cannot be
// aborted, do not notice ranks that disagree, and round 16-bit sums at every rank.
#include "distributed/transport/transport.h"

#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"
#include "distributed/transport/gloo/algorithms.h"
#include "distributed/transport/gloo/mailbox.h"

namespace tenon {
namespace {

using namespace std::chrono_literals;

// At the end, the time for the last frames to leave, and then for the sockets to close.
constexpr Milliseconds kDrainTimeout = 1s, kCloseTimeout = 2s;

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

  std::function<void()> Exchange(const Call& /*call*/,
                                 const std::vector<Message>& messages) override {
    struct Outcome {
      std::mutex mutex;
      std::condition_variable changed;
      std::optional<bool> succeeded;
    };
    const auto outcome = std::make_shared<Outcome>();
    std::vector<Message> detached = messages;
    for (Message& message : detached) message.data = Flat(message.data);
    Post(std::move(detached), [outcome, wire = wire_] {
      const std::scoped_lock lock(outcome->mutex);
      outcome->succeeded = !wire->failed();
      outcome->changed.notify_all();
    });
    return [outcome, wire = wire_] {
      std::unique_lock lock(outcome->mutex);
      WaitUntil(outcome->changed, lock, [&] { return outcome->succeeded.has_value(); });
      if (outcome->succeeded == false) wire->ThrowIfFailed();
    };
  }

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

std::shared_ptr<Transport> WrapGloo(std::shared_ptr<c10d::Backend> gloo) {
  return std::make_shared<GlooTransport>(std::move(gloo));
}

}  // namespace tenon
