// Gloo's waits cannot be ended, so other threads do them, and are abandoned on an abort. Its
// work may then still go on, so it gets copies and never the caller's tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/InferenceMode.h>

#include <condition_variable>
#include <cstring>
#include <future>
#include <limits>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "device/driver/interrupt.h"
#include "distributed/health/threads.h"
#include "distributed/transport/dense.h"
#include "distributed/transport/transport.h"

namespace tenon {
namespace {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

c10d::ReduceOp::RedOpType ToGloo(int32_t reduction) {
  using Op = c10d::ReduceOp;
  static constexpr Op::RedOpType kOps[] = {Op::SUM,    Op::PRODUCT, Op::MIN, Op::MAX, Op::UNUSED,
                                           Op::UNUSED, Op::BAND,    Op::BOR, Op::BXOR};
  return kOps[reduction - TENON_SUM];
}

void CopyBytes(const at::Tensor& to, const at::Tensor& from) {
  if (to.numel() != 0) std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
}

// Gloo writes it outside inference mode, and frees it without the GIL, so Python never sees it.
at::Tensor BlankLike(const at::Tensor& flat) {
  const c10::InferenceMode ordinary(false);
  return at::Tensor(at::detail::empty_cpu(flat.sizes(), flat.scalar_type()));
}

at::Tensor CopyOf(const at::Tensor& flat) {
  at::Tensor copy = BlankLike(flat);
  CopyBytes(copy, flat);
  return copy;
}

// Gloo's work keeps the state of the thread that starts it, with its Python objects. A thread that
// frees those while Python shuts down aborts the process, so the work gets a new thread's state.
const at::ThreadLocalState& BlankState() {
  static const auto* const blank =
      std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
  return *blank;
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(std::shared_ptr<c10d::Backend> gloo)
      : Transport(c10::kCPU, TENON_HAS_TAGS | TENON_HAS_ANY_SOURCE), gloo_(std::move(gloo)) {}

  // Gloo's destructor waits for its work, so a stuck one goes to a thread that can be left behind.
  // NOLINTNEXTLINE(bugprone-exception-escape): only if no thread can be started.
  ~GlooTransport() override {
    if (Failure()) Spawn([gloo = std::move(gloo_)] {});
  }

  void Abort(const std::string& reason) override { shared_->Fail(reason); }

  std::optional<std::string> Failure() const override {
    const std::scoped_lock lock(shared_->mutex);
    return shared_->failure;
  }

  // Its own reduce-scatter is a whole all-reduce, its 16-bit sums round at every rank, and its MIN
  // and MAX can lose a NaN.
  bool Offers(Primitive primitive, c10::ScalarType dtype, int32_t reduction) const override {
    if (reduction == 0) return primitive != Primitive::kAllToAll;
    const bool orders = reduction == TENON_MIN || reduction == TENON_MAX;
    if (orders && c10::isFloatingType(dtype)) return false;
    static constexpr c10::ScalarType kDtypes[] = {c10::kFloat, c10::kDouble, c10::kByte,
                                                  c10::kChar,  c10::kInt,    c10::kLong};
    return primitive == Primitive::kAllReduce && ToGloo(reduction) != c10d::ReduceOp::UNUSED &&
           std::ranges::find(kDtypes, dtype) != std::end(kDtypes);
  }

  void Run(const Call& /*call*/, const Step& step) override {
    if (step.out.numel() == 0) return;
    const c10::ScalarType dtype = step.reduction.op != 0 ? step.out.scalar_type() : c10::kByte;
    const at::Tensor result = Flat(step.out, dtype);
    const auto [work, out] = Start(step, result);
    Await({work});
    CopyBytes(result, out);
  }

  std::function<void()> Exchange(const Call& /*call*/,
                                 const std::vector<Message>& messages) override {
    Works works;
    std::vector<std::pair<size_t, int32_t*>> sources;
    std::vector<std::pair<at::Tensor, at::Tensor>> deliveries;
    try {
      for (const Message& message : messages) {
        const at::Tensor given = Flat(message.data, c10::kByte);
        std::vector<at::Tensor> data = {CopyOf(given)};
        if (!message.is_send) deliveries.emplace_back(given, data[0]);
        const int tag = message.tag == kOwnTag ? std::numeric_limits<int>::max() : message.tag;
        if (message.source != nullptr) sources.emplace_back(works.size(), message.source);
        const at::ThreadLocalStateGuard blank(BlankState());
        works.push_back(message.is_send                    ? gloo_->send(data, message.peer, tag)
                        : message.peer == TENON_ANY_SOURCE ? gloo_->recvAnysource(data, tag)
                                                           : gloo_->recv(data, message.peer, tag));
      }
    } catch (const std::exception& error) {
      shared_->Fail(error.what());
      throw;
    }
    return [this, works, sources, deliveries] {
      Await(works);
      for (const auto& [to, from] : deliveries) CopyBytes(to, from);
      for (const auto& [index, source] : sources) *source = works[index]->sourceRank();
    };
  }

 private:
  struct Shared {
    void Fail(const std::string& reason) {
      const std::scoped_lock lock(mutex);
      if (!failure) failure = reason;
      changed.notify_all();
    }

    std::mutex mutex;
    std::condition_variable changed;
    std::optional<std::string> failure;
  };

  // Returns the work, and the tensor in which it will leave the bytes for `result`.
  std::pair<c10::intrusive_ptr<c10d::Work>, at::Tensor> Start(const Step& step,
                                                              const at::Tensor& result) {
    const bool broadcasts = step.primitive == Primitive::kBroadcast;
    const bool in_place = broadcasts || step.primitive == Primitive::kAllReduce;
    std::vector<at::Tensor> in = {
        CopyOf(broadcasts ? result : Flat(step.in, result.scalar_type()))};
    at::Tensor out = in_place ? in[0] : BlankLike(result);
    const at::ThreadLocalStateGuard blank(BlankState());
    if (broadcasts) return {gloo_->broadcast(in, {.rootRank = step.root}), out};
    if (in_place) return {gloo_->allreduce(in, {.reduceOp = ToGloo(step.reduction.op)}), out};
    return {gloo_->_allgather_base(out, in[0]), out};
  }

  void Await(const Works& works) {
    const auto done = std::make_shared<bool>(false);
    Spawn([shared = shared_, works, done] {
      try {
        for (const auto& work : works) work->wait();
      } catch (const std::exception& error) {
        return shared->Fail(error.what());
      }
      const std::scoped_lock lock(shared->mutex);
      *done = true;
      shared->changed.notify_all();
    });
    std::unique_lock lock(shared_->mutex);
    WaitUntil(shared_->changed, lock, [&] { return *done || shared_->failure; });
    TORCH_CHECK_WITH(DistBackendError, *done, *shared_->failure);
  }

  std::shared_ptr<c10d::Backend> gloo_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace

std::shared_ptr<Transport> WrapGloo(std::shared_ptr<c10d::Backend> gloo) {
  return std::make_shared<GlooTransport>(std::move(gloo));
}

}  // namespace tenon
