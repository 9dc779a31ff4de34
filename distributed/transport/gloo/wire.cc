#include "distributed/transport/gloo/wire.h"

#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <tenon/driver.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "distributed/health/threads.h"

namespace tenon {
namespace {

// A wait that times out closes every connection. Timeouts are the watchdog's business.
constexpr std::chrono::years kForever{10};
// A tick can hide a transfer's completion from one wait, but hardly from so many in a row.
constexpr int kMostDoubts = 4;

thread_local const Wire* served_wire = nullptr;

std::string DescribeLoss(int peer, std::string_view detail = "") {
  const std::string who = peer == TENON_ANY_SOURCE ? "a rank" : "rank " + std::to_string(peer);
  std::string loss = "the connection to " + who + " has closed";
  // Gloo's text has its source line first, and general advice last.
  if (const size_t start = detail.find("] "); start != detail.npos) detail.remove_prefix(start + 2);
  detail = detail.substr(0, detail.find(". This is typically"));
  return detail.empty() ? loss : c10::str(loss, " (Gloo: ", detail, ")");
}

// Gloo's errors of input and output are runtime_errors, and torch's own are not.
template <typename Action>
auto NamingLoss(int peer, const Action& action) {
  try {
    return action();
  } catch (const std::runtime_error& error) {
    throw PeerLost(DescribeLoss(peer, error.what()));
  }
}

template <typename Start>
Transfer Begin(int peer, const void* data, size_t bytes, const Start& start) {
  static char nothing;
  std::vector<at::Tensor> tensors = {
      at::for_blob(bytes == 0 ? &nothing : const_cast<void*>(data), {static_cast<int64_t>(bytes)})
          .options(c10::kByte)
          .target_device(c10::kCPU)
          .make_tensor()};
  // For a profiler, Gloo's work keeps the state of the thread that starts it, with its Python
  // objects. A thread that frees those while Python shuts down aborts the process.
  std::optional<at::DisableRecordFunctionGuard> unprofiled;
  if (at::hasCallbacks()) unprofiled.emplace();
  Transfer transfer{.peer = peer};
  transfer.work.reset(NamingLoss(peer, [&] { return start(tensors); }).release());
  return transfer;
}

}  // namespace

void Transfer::Drop::operator()(c10d::Work* work) const { c10::raw::intrusive_ptr::decref(work); }

Wire::Ticks::Ticks(Wire& wire) : wire_(wire.shared_from_this()) {
  std::unique_lock lock(wire.mutex_);
  ++wire.tick_users_;
  if (std::exchange(wire.ticking_, true)) return;
  lock.unlock();
  try {
    wire.StartThread([&wire] { wire.Tick(); });
  } catch (const std::exception& error) {
    --wire.tick_users_;
    wire.Fail(MessageOf(error));  // Others may be counting on the ticks by now.
    throw;
  }
}

// The watches start now, since a write to a peer that has just closed resets the connection, and
// loses what that peer has sent last.
Wire::Wire(std::shared_ptr<c10d::Backend> gloo)
    : rank_(gloo->getRank()), world_(gloo->getSize()), gloo_(std::move(gloo)), watches_(world_) {
  for (int peer = 0; peer < world_; ++peer) {
    try {
      if (peer != rank_) watches_[peer] = Receive(peer, kWatchLane, nullptr, 0);
    } catch (const PeerLost&) {
      continue;  // Having no watch, it counts as lost.
    }
  }
}

std::shared_ptr<c10d::Backend> Wire::Backend() const {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, !failed_, failure_);
  return gloo_;
}

Transfer Wire::Send(int peer, int lane, const void* data, size_t bytes) {
  return Begin(peer, data, bytes,
               [&](auto& tensors) { return Backend()->send(tensors, peer, lane); });
}

Transfer Wire::Receive(int peer, int lane, void* data, size_t capacity) {
  return Begin(peer, data, capacity, [&](auto& tensors) {
    return peer == TENON_ANY_SOURCE ? Backend()->recvAnysource(tensors, lane)
                                    : Backend()->recv(tensors, peer, lane);
  });
}

bool Wire::Await(Transfer& transfer, const std::atomic<bool>* give_way) {
  c10d::Work* const work = transfer.work.get();
  if (work == nullptr) return true;
  {
    const std::scoped_lock lock(mutex_);
    if (failed_ || (give_way != nullptr && *give_way)) return false;
    awaited_.emplace_back(work, give_way);
  }
  const auto forget = [this, give_way](c10d::Work* work) {
    const std::scoped_lock lock(mutex_);
    std::erase(awaited_, std::pair(work, give_way));
  };
  std::unique_ptr<c10d::Work, decltype(forget)> awaiting(work, forget);
  const bool complete = NamingLoss(transfer.peer, [&] { return work->wait(kForever); });
  awaiting.reset();
  if (complete) {
    if (transfer.peer == TENON_ANY_SOURCE) transfer.peer = work->sourceRank();
    transfer.work.reset();
  } else if (transfer.peer != TENON_ANY_SOURCE && !failed_) {
    const std::optional<std::string> loss = Loss(transfer.peer);
    if (loss && ++transfer.doubts > kMostDoubts) throw PeerLost(*loss);
  }
  return complete;
}

void Wire::Raise(std::atomic<bool>& give_way) {
  const std::scoped_lock lock(mutex_);
  give_way = true;
  for (const auto& [work, flag] : awaited_) {
    if (flag == &give_way) work->abort();
  }
}

void Wire::Check(Transfer& transfer) {
  if (!transfer.work) return;
  transfer.work->abort();
  NamingLoss(transfer.peer, [&] { return transfer.work->wait(kForever); });
}

std::optional<std::string> Wire::Loss(int peer) {
  const std::scoped_lock lock(mutex_);
  if (watches_.empty() || !watches_[peer].work) return DescribeLoss(peer);
  try {
    Check(watches_[peer]);
    return std::nullopt;
  } catch (const PeerLost& lost) {
    return lost.what();
  }
}

void Wire::Tick() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kWaitSlice, [&] { return failed(); }) && tick_users_ != 0) {
    for (const auto& each : awaited_) each.first->abort();
  }
  ticking_ = false;
}

void Wire::FailLocked(const std::string& reason) {
  if (failed_) return;
  failure_ = reason;
  failed_ = true;
  for (const auto& each : awaited_) each.first->abort();
  changed_.notify_all();
}

void Wire::Fail(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  FailLocked(reason);
}

void Wire::FailWithMismatch(const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  if (!failed_) mismatched_ = true;
  FailLocked(reason);
}

std::optional<std::string> Wire::Failure() const {
  if (!failed_) return std::nullopt;
  return failure_;  // It never changes again.
}

void Wire::ThrowIfFailed() const { TORCH_CHECK_WITH(DistBackendError, !failed_, failure_); }

void Wire::AwaitFailure() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failed(); });
}

void Wire::Close(const std::string& reason) {
  std::unique_lock lock(mutex_);
  FailLocked(reason);
  if (!gloo_) return;
  auto remains = std::make_shared<std::pair<decltype(gloo_), decltype(watches_)>>(
      std::move(gloo_), std::exchange(watches_, {}));
  lock.unlock();
  try {
    // Gloo takes up to 10 ms to close each socket.
    StartThread([remains]() mutable { *remains = {}; });
  } catch (const std::exception&) {
    *remains = {};
  }
}

void Wire::StartThread(std::function<void()> task) {
  const auto count = [](Wire& wire, int change) {
    const std::scoped_lock lock(wire.mutex_);
    wire.threads_ += change;
    if (wire.threads_ == 0) wire.changed_.notify_all();
  };
  count(*this, 1);
  try {
    Spawn([self = shared_from_this(), task = std::move(task), count]() mutable {
      served_wire = self.get();
      std::exchange(task, nullptr)();
      served_wire = nullptr;
      count(*self, -1);
    });
  } catch (const std::exception&) {
    count(*this, -1);
    throw;
  }
}

bool Wire::OnOwnThread() const { return served_wire == this; }

void Wire::AwaitThreads(std::chrono::milliseconds limit) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return threads_ == 0; });
}

}  // namespace tenon
