#include "distributed/transport/gloo/pipeline.h"

#include <utility>

namespace tenon {
namespace {

constexpr int kStepsInFlight = 4;

}  // namespace

Held Pipeline::Read(const Region& piece) {
  if (piece.on_host() || piece.bytes == 0) return {Region::OnHost(piece.data(), piece.bytes)};
  if (!piece.SameAs(last_read_)) {
    last_copy_ = {};
    const Buffer buffer = pool_.Take();
    last_copy_ = {Region::OnHost(buffer.get(), piece.bytes), buffer};
    last_copy_.region.CopyFrom(piece);
    last_read_ = piece;
  }
  return last_copy_;
}

void Pipeline::Add(Step step) {
  const Region& received = step.received;
  const auto travels = [&](const Region& region) {
    const bool has_ridden = step.is_first && step.piece == 0 && greeting_.Carries(region.bytes);
    return region.bytes != 0 && !has_ridden;
  };
  const bool sends = travels(step.sent.region), receives = travels(received);
  if (!sends && received.bytes == 0) return;
  while ((sends || receives) && in_flight_ == kStepsInFlight) FinishOldest();

  Running running;
  const int lane = kFirstPieceLane + static_cast<int>(step.piece % kPieceLanes);
  const char* arrival = greeting_.data(step.from);
  if (receives) {
    const bool cannot_overflow = ended_ != 0 || received.bytes == kPieceBytes;
    const bool direct = received.on_host() && !step.consume && cannot_overflow;
    if (!direct) running.landing = pool_.Take();
    char* const target = direct ? received.data() : running.landing.get();
    running.transfers[0] =
        wire_.Receive(step.from, lane, target, direct ? received.bytes : kPieceBytes);
    arrival = target;
  }
  if (sends) {
    const Held sent = step.sent.buffer ? step.sent : Read(step.sent.region);
    running.sent = sent.buffer;
    running.transfers[1] = wire_.Send(step.to, lane, sent.region.data(), sent.region.bytes);
  }
  running.end = [received, arrival, consume = std::move(step.consume)] {
    if (received.bytes == 0) return;
    consume ? consume(arrival) : received.CopyFrom(Region::OnHost(arrival, received.bytes));
  };
  running_.push_back(std::move(running));
  in_flight_ += sends || receives ? 1 : 0;
}

size_t Pipeline::Then(std::function<void()> action) {
  running_.push_back({std::move(action)});
  return ended_ + running_.size();
}

void Pipeline::FinishThrough(size_t mark) {
  while (ended_ < mark) FinishOldest();
}

void Pipeline::FinishOldest() {
  greeting_.Finish();
  Running& oldest = running_.front();
  in_flight_ -= oldest.transfers[0].work || oldest.transfers[1].work ? 1 : 0;
  AwaitAll(wire_, oldest.transfers);
  oldest.end();
  running_.pop_front();
  ++ended_;
}

}  // namespace tenon
