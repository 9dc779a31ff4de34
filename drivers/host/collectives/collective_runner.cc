#include "drivers/host/collectives/collective_runner.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <string>
#include <type_traits>

#include "drivers/common/dtypes.h"

namespace tenon::host {
namespace {

using drivers::ElementSize;
using drivers::Join;

static_assert(sizeof(Collective) <= SharedMemory::kCallRecordBytes);
static_assert(std::has_unique_object_representations_v<CallName>);

constexpr uint64_t kCacheLine = 64;
// Up to this much from all peers, an all-reduce is cheaper done whole by every rank, in one step.
constexpr uint64_t kAtOnceBytes = 16 << 10;
// From this much a rank, a copy saved is worth a system call and a further barrier.
constexpr uint64_t kSingleCopyBytes = 32 << 10;
// An all-reduce saves less, since its data crosses between the cores twice either way.
constexpr uint64_t kSingleCopyAllReduceBytes = 1 << 20;
// Ranks that gather piece by piece find each other's piece still in the cache.
constexpr uint64_t kGatherPiece = 256 << 10;

void CopyBytes(char* to, const char* from, uint64_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// The bytes for each peer that fit one slot together.
uint64_t PieceBytes(int32_t world) {
  return SharedMemory::kSlotBytes / std::max(world - 1, 1) / kCacheLine * kCacheLine;
}

// Where `other` comes among the peers of `rank`.
uint64_t PeerIndex(int32_t rank, int32_t other) { return other < rank ? other : other - 1; }

std::string Describe(const Collective& collective, bool in_full) {
  const CallName& name = collective.name;
  std::string call =
      Join(name.collective, " #", name.sequence, *name.detail ? " " : "", name.detail);
  if (!in_full) return call;
  return Join(call, " (operation ", collective.kind, ", count ", collective.count, ", dtype ",
              collective.dtype, ", reduction ", collective.reduction, ", root ", collective.root,
              ")");
}

}  // namespace

Collective Collective::Of(Kind kind, const TenonCollective& call, int32_t world) {
  const bool reduces = kind == kAllReduce || kind == kReduceScatter;
  if (reduces ? !CanReduce(call.dtype, call.reduction) : ElementSize(call.dtype) == 0) {
    throw Error(TENON_INVALID, call.call->collective, " cannot take dtype ", call.dtype,
                " with reduction ", call.reduction);
  }
  if (kind == kBroadcast && (call.root < 0 || call.root >= world)) {
    throw Error(TENON_INVALID, call.call->collective, " has root ", call.root,
                ", which is no rank of a group of ", world);
  }
  const bool has_input = call.count != 0 && kind != kBroadcast;
  return {CallName::Of(*call.call),
          kind,
          call.dtype,
          reduces ? call.reduction : 0,
          kind == kBroadcast ? call.root : 0,
          call.count,
          call.count != 0 ? static_cast<char*>(call.out->address) : nullptr,
          has_input ? static_cast<const char*>(call.in->address) : nullptr,
          call.premultiplier};
}

uint64_t CollectiveRunner::Parts::Begin(int32_t rank, uint64_t at) const {
  return std::min(rank * stride + std::min(at, stride), total);
}

uint64_t CollectiveRunner::Parts::Length(int32_t rank, uint64_t at, uint64_t limit) const {
  return std::min(Begin(rank + 1) - Begin(rank, at), limit);
}

void CollectiveRunner::Run(const Collective& collective, int32_t (*interrupted)()) {
  mine_ = &collective;
  interrupted_ = interrupted;
  compared_ = false;
  std::memcpy(shared_.call_record(shared_.rank(), ++collectives_), &collective, sizeof(collective));

  const uint64_t bytes = collective.count * ElementSize(collective.dtype), world = shared_.world();
  if (bytes == 0) return Barrier();
  Parts parts = {bytes, bytes * world};
  uint64_t large = kSingleCopyBytes;
  if (collective.kind == Collective::kAllReduce) {
    if (bytes * std::max<uint64_t>(world - 1, 1) <= kAtOnceBytes) return AllReduceAtOnce(bytes);
    parts = {(bytes / world / kCacheLine + 1) * kCacheLine, bytes};
    large = kSingleCopyAllReduceBytes;
  }
  if (shared_.single_copy() && parts.stride >= large) return RunWithSingleCopy(parts);
  RunThroughSlots(parts);
}

void CollectiveRunner::RunThroughSlots(const Parts& parts) {
  const Collective::Kind kind = mine_->kind;
  const bool one_piece_a_slot = kind == Collective::kBroadcast || kind == Collective::kAllGather;
  const uint64_t piece = one_piece_a_slot ? SharedMemory::kSlotBytes : PieceBytes(shared_.world());
  const int32_t rank = shared_.rank();
  for (uint64_t at = 0; at < parts.stride; at += piece) {
    const uint64_t length = parts.Length(rank, at, piece);
    switch (kind) {
      case Collective::kBroadcast:
        BroadcastStep(at, length);
        break;
      case Collective::kAllGather:
        GatherStep(mine_->in + at, parts, at, piece);
        break;
      case Collective::kReduceScatter:
        ScatterStep(parts, at, piece);
        ReduceInputs(mine_->out + at, length);
        break;
      case Collective::kAllReduce:
        ScatterStep(parts, at, piece);
        ReduceInputs(mine_->out + parts.Begin(rank, at), length);
        GatherStep(mine_->out + parts.Begin(rank, at), parts, at, piece);
        break;
      case Collective::kAllToAll:
        ScatterStep(parts, at, piece);
        for (int32_t peer = 0; peer < shared_.world(); ++peer) {
          CopyBytes(mine_->out + parts.Begin(peer, at), inputs_[peer].values, length);
        }
        break;
    }
  }
}

void CollectiveRunner::AllReduceAtOnce(uint64_t bytes) {
  CopyBytes(shared_.slot(shared_.rank(), steps_ + 1), mine_->in, bytes);
  Barrier();
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    inputs_[rank].values = shared_.slot(rank, steps_);
  }
  ReduceInputs(mine_->out, bytes);
}

void CollectiveRunner::BroadcastStep(uint64_t at, uint64_t length) {
  char* slot = shared_.slot(mine_->root, steps_ + 1);
  if (shared_.rank() == mine_->root) CopyBytes(slot, mine_->out + at, length);
  Barrier();
  if (shared_.rank() != mine_->root) CopyBytes(mine_->out + at, slot, length);
}

void CollectiveRunner::ScatterStep(const Parts& parts, uint64_t at, uint64_t piece) {
  const int32_t rank = shared_.rank();
  // Packed, so that small collectives touch few pages.
  const uint64_t pitch = std::min(piece, (parts.stride + kCacheLine - 1) / kCacheLine * kCacheLine);
  for (int32_t peer = 0; peer < shared_.world(); ++peer) {
    if (peer == rank) continue;
    CopyBytes(shared_.slot(rank, steps_ + 1) + PeerIndex(rank, peer) * pitch,
              mine_->in + parts.Begin(peer, at), parts.Length(peer, at, piece));
  }
  Barrier();
  for (int32_t peer = 0; peer < shared_.world(); ++peer) {
    inputs_[peer].values = peer == rank
                               ? mine_->in + parts.Begin(rank, at)
                               : shared_.slot(peer, steps_) + PeerIndex(peer, rank) * pitch;
  }
}

void CollectiveRunner::GatherStep(const char* mine, const Parts& parts, uint64_t at,
                                  uint64_t piece) {
  const int32_t rank = shared_.rank();
  CopyBytes(shared_.slot(rank, steps_ + 1), mine, parts.Length(rank, at, piece));
  CopyBytes(mine_->out + parts.Begin(rank, at), mine, parts.Length(rank, at, piece));
  Barrier();
  for (int32_t peer = 0; peer < shared_.world(); ++peer) {
    if (peer == rank) continue;
    CopyBytes(mine_->out + parts.Begin(peer, at), shared_.slot(peer, steps_),
              parts.Length(peer, at, piece));
  }
}

void CollectiveRunner::RunWithSingleCopy(const Parts& parts) {
  const int32_t rank = shared_.rank(), world = shared_.world();
  // Each rank starts with its own part and goes round, so that they do not all read the same peer.
  const auto gather = [&](auto source) {
    for (uint64_t at = 0; at < parts.stride; at += kGatherPiece) {
      CopyBytes(mine_->out + parts.Begin(rank, at), source(rank) + at,
                parts.Length(rank, at, kGatherPiece));
      for (int32_t peer = (rank + 1) % world; peer != rank; peer = (peer + 1) % world) {
        shared_.ReadPeer(peer, mine_->out + parts.Begin(peer, at), source(peer) + at,
                         parts.Length(peer, at, kGatherPiece));
      }
    }
  };
  Barrier();
  switch (mine_->kind) {
    case Collective::kBroadcast:
      if (rank != mine_->root) {
        shared_.ReadPeer(mine_->root, mine_->out, Posted(mine_->root).out, parts.stride);
      }
      break;
    case Collective::kAllGather:
      gather([&](int32_t peer) { return Posted(peer).in; });
      break;
    case Collective::kReduceScatter:
      ReduceFromPeers(mine_->out, parts);
      break;
    case Collective::kAllReduce:
      ReduceFromPeers(mine_->out + parts.Begin(rank), parts);
      Barrier();
      gather([&](int32_t peer) { return Posted(peer).out + parts.Begin(peer); });
      break;
    case Collective::kAllToAll:
      gather([&](int32_t peer) { return Posted(peer).in + parts.Begin(rank); });
      break;
  }
  // Keeps every buffer in place while it is read, and throws if its owner left before that.
  Barrier();
}

void CollectiveRunner::ReduceFromPeers(char* out, const Parts& parts) {
  const int32_t rank = shared_.rank();
  const uint64_t piece = std::max<uint64_t>(PieceBytes(shared_.world()), 32 << 10);
  const uint64_t pitch = piece + kCacheLine;  // Each copy is shifted by less than a line.
  fetched_.resize(pitch * (shared_.world() - 1));
  for (uint64_t at = 0; at < parts.Length(rank); at += piece) {
    const uint64_t length = parts.Length(rank, at, piece);
    for (int32_t peer = 0; peer < shared_.world(); ++peer) {
      inputs_[peer].values = Posted(peer).in + parts.Begin(rank, at);
      if (peer == rank) continue;
      char* copy = fetched_.data() + PeerIndex(rank, peer) * pitch;
      // The kernel's copy is several times slower unless both ends are aligned alike.
      copy +=
          (reinterpret_cast<uintptr_t>(inputs_[peer].values) - reinterpret_cast<uintptr_t>(copy)) %
          kCacheLine;
      shared_.ReadPeer(peer, copy, inputs_[peer].values, length);
      inputs_[peer].values = copy;
    }
    ReduceInputs(out + at, length);
  }
}

void CollectiveRunner::ReduceInputs(char* out, uint64_t bytes) {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    inputs_[rank].premultiplier = Posted(rank).premultiplier;
  }
  Reduce(out, inputs_, bytes / ElementSize(mine_->dtype), mine_->dtype, mine_->reduction);
}

void CollectiveRunner::Barrier() {
  // No rank can have finished this step yet, so one that has left did not do its part.
  if (shared_.departures() != 0) throw Error(*FirstAbsence());
  shared_.arrivals(shared_.rank()) = ++steps_;
  AllArrived() ? shared_.barrier_event().Notify() : AwaitPeers();
  if (!std::exchange(compared_, true)) CompareCalls();
}

void CollectiveRunner::AwaitPeers() {
  const Clock::time_point deadline = shared_.NextDeadline();
  const auto settled = [this] { return AllArrived() || shared_.departures() != 0; };
  for (auto spin = shared_.spin();; spin = {}) {
    shared_.barrier_event().Wait(settled, spin);
    if (AllArrived()) return;
    const std::optional<Error> absence = FirstAbsence();
    // Looked at after the absence, since a rank may arrive, finish and leave at any moment.
    std::vector<int32_t> missing;
    for (int32_t rank = 0; rank < shared_.world(); ++rank) {
      if (shared_.arrivals(rank) < steps_) missing.push_back(rank);
    }
    if (missing.empty()) return;
    if (absence) throw Error(*absence);
    if (Clock::now() >= deadline) throw shared_.TimedOut(missing);
    if (interrupted_ && interrupted_()) throw Error(TENON_INTERRUPTED, "interrupted");
  }
}

bool CollectiveRunner::AllArrived() const {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    if (shared_.arrivals(rank) < steps_) return false;
  }
  return true;
}

std::optional<Error> CollectiveRunner::FirstAbsence() const {
  for (int32_t rank = 0; rank < shared_.world(); ++rank) {
    if (std::optional<Error> absence = shared_.Absence(rank)) return absence;
  }
  return std::nullopt;
}

void CollectiveRunner::CompareCalls() const {
  const Collective& first = Posted(0);
  for (int32_t rank = 1; rank < shared_.world(); ++rank) {
    const Collective& other = Posted(rank);
    if (std::memcmp(&first, &other, offsetof(Collective, out)) == 0) continue;
    const bool look_alike = Describe(first, false) == Describe(other, false);
    throw Error(TENON_INVALID, "rank 0 called ", Describe(first, look_alike), ", but rank ", rank,
                " called ", Describe(other, look_alike), ". Every rank must make the same call.");
  }
}

const Collective& CollectiveRunner::Posted(int32_t rank) const {
  return *static_cast<const Collective*>(shared_.call_record(rank, collectives_));
}

}  // namespace tenon::host
