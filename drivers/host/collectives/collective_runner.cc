#include "drivers/host/collectives/collective_runner.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <exception>
#include <mutex>
#include <utility>

#include "drivers/common/dtypes.h"
#include "drivers/host/collectives/streaming_copy.h"
#include "drivers/host/runtime/parallel.h"

namespace tenon::host {
namespace {

using drivers::ElementSize;
using enum Collective::Kind;

// Up to this much from all peers, an all-reduce is cheaper done whole by every rank, in one step.
constexpr uint64_t kAtOnceBytes = 16 << 10;
// From this much a rank and entry, a copy saved is worth a system call and a further barrier.
constexpr uint64_t kSingleCopyBytes = 32 << 10;
// From this much a rank, it may pay to fill the slots past the cache.
constexpr uint64_t kStreamedSlotBytes = 256 << 10;
// An output of this size would not stay in a core's share of the cache.
constexpr uint64_t kStreamedOutputBytes = 4 << 20;
constexpr uint64_t kBytesPerTask = 512 << 10, kBytesBetweenPolls = 64 << 10;

void CopyBytes(char* to, const char* from, uint64_t bytes, bool streamed = false) {
  if (bytes == 0 || to == from) return;
  streamed ? StreamingCopy(to, from, bytes) : void(std::memcpy(to, from, bytes));
}

// The bytes for each peer that fit one slot together.
uint64_t PieceBytes(int32_t world) {
  return SharedMemory::kSlotBytes / std::max(world - 1, 1) / kCacheLine * kCacheLine;
}

// Where `other` comes among the peers of `rank`.
uint64_t PeerIndex(int32_t rank, int32_t other) { return other < rank ? other : other - 1; }

}  // namespace

template <typename Visit>
void CollectiveRunner::ForEachPiece(uint64_t begin, uint64_t length, Visit visit) const {
  const std::vector<Entry>& entries = mine_->entries;
  const uint64_t end = begin + length;
  auto entry = std::ranges::upper_bound(entries, begin, {}, &Entry::start) - 1;
  for (; entry != entries.end() && entry->start < end; ++entry) {
    const uint64_t from = std::max(begin, entry->start);
    const uint64_t to = std::min(end, entry->start + entry->stride);
    visit(Piece{static_cast<size_t>(entry - entries.begin()), *entry, from - entry->start,
                to - from, from - begin});
  }
}

template <typename Visit>
void CollectiveRunner::InParallel(uint64_t begin, uint64_t most, Visit visit) const {
  const uint64_t total = mine_->length(), task = kBytesPerTask / size_;
  std::once_flag failed;
  std::exception_ptr failure;
  const auto run = [&](uint64_t first, uint64_t last) {
    try {
      const uint64_t end = std::min(begin + last * task, total);
      for (uint64_t at = begin + first * task; at < end; at += most) {
        ForEachPiece(at, std::min(most, end - at), visit);
      }
    } catch (const std::exception&) {
      std::call_once(failed, [&] { failure = std::current_exception(); });
    }
  };
  const uint64_t tasks = (total - begin + task - 1) / task;
  caller_ != nullptr ? ParallelFor(caller_, tasks, 1, run) : run(0, tasks);
  if (failure) std::rethrow_exception(failure);
}

void CollectiveRunner::Run(const Collective& collective, const TenonCore* caller) {
  const Collective::Call& call = collective.call;
  mine_ = &collective;
  caller_ = caller;
  size_ = ElementSize(call.dtype);
  const uint64_t part_bytes = collective.length() * size_;
  // An all-reduce writes where it has just read, so those lines are in the cache anyway.
  streams_output_ = call.kind != kAllReduce &&
                    part_bytes * (call.kind == kBroadcast ? 1 : world_) >= kStreamedOutputBytes;
  lockstep_.Begin(collective, caller != nullptr ? caller->interrupted : nullptr);
  if (call.count == 0) return lockstep_.Barrier();
  if (call.kind == kAllReduce && call.count * size_ * std::max(world_ - 1, 1) <= kAtOnceBytes) {
    return AllReduceAtOnce();
  }
  // An all-reduce would save nothing, since its data crosses between the cores twice either way.
  const bool single_copy = shared_.single_copy() && call.kind != kAllReduce &&
                           part_bytes / collective.entries.size() >= kSingleCopyBytes;
  single_copy ? RunWithSingleCopy() : RunThroughSlots();
  if (call.kind != kReduceScatter) return;
  for (const Entry& entry : collective.entries) {
    std::fill(entry.out + entry.Length(rank_) * size_, entry.out + entry.stride * size_, 0);
  }
}

void CollectiveRunner::AllReduceAtOnce() {
  const Entry& entry = mine_->entries[0];
  CopyBytes(lockstep_.SlotToFill(), entry.in, entry.total * size_);
  lockstep_.Barrier();
  for (int32_t rank = 0; rank < world_; ++rank) {
    inputs_[rank] = {lockstep_.FilledSlot(rank), mine_->call.dtype,
                     lockstep_.Posted(rank).premultiplier};
  }
  Reduce(entry.out, inputs_, entry.total, mine_->call.dtype, mine_->call.reduction);
}

void CollectiveRunner::RunThroughSlots() {
  const uint64_t bytes = mine_->length() * size_;
  streams_slots_ = false;
  if (bytes < kStreamedSlotBytes) return RunSteps();
  StoreTuner& tuner = tuners_[{mine_->call.kind, std::bit_width(bytes)}];
  streams_slots_ = tuner.streams();
  const Clock::time_point start = Clock::now() - lockstep_.waited();
  RunSteps();
  const Clock::duration busy = Clock::now() - lockstep_.waited() - start;
  tuner.Record(static_cast<double>(busy.count()) / static_cast<double>(bytes));
}

void CollectiveRunner::RunSteps() {
  const Collective::Kind kind = mine_->call.kind;
  const bool scatters = kind != kBroadcast && kind != kAllGather;
  const uint64_t most = (scatters ? PieceBytes(world_) : SharedMemory::kSlotBytes) / size_;
  for (uint64_t begin = 0; begin < mine_->length(); begin += most) {
    const uint64_t length = std::min(most, mine_->length() - begin);
    if (kind == kBroadcast) BroadcastStep(begin, length);
    if (scatters) ScatterStep(begin, length);
    if (kind == kAllGather || kind == kAllReduce) GatherStep(begin, length);
  }
}

void CollectiveRunner::BroadcastStep(uint64_t begin, uint64_t length) {
  char* data = mine_->entries[0].out + begin * size_;
  const int32_t root = mine_->call.root;
  if (rank_ == root) CopyBytes(lockstep_.SlotToFill(), data, length * size_, streams_slots_);
  lockstep_.Barrier();
  if (rank_ != root) CopyBytes(data, lockstep_.FilledSlot(root), length * size_, streams_output_);
}

void CollectiveRunner::ScatterStep(uint64_t begin, uint64_t length) {
  // Packed, so that small collectives touch few pages.
  const uint64_t pitch = (length * size_ + kCacheLine - 1) / kCacheLine * kCacheLine;
  const uint64_t in_size = InputSize(rank_);
  ForEachPiece(begin, length, [&](const Piece& piece) {
    for (int32_t peer = 0; peer < world_; ++peer) {
      if (peer == rank_) continue;
      CopyBytes(lockstep_.SlotToFill() + PeerIndex(rank_, peer) * pitch + piece.offset * in_size,
                piece.entry.in + piece.entry.Begin(peer, piece.at) * in_size,
                piece.entry.Length(peer, piece.at, piece.length) * in_size, streams_slots_);
    }
  });
  lockstep_.Barrier();
  ForEachPiece(begin, length, [&](const Piece& piece) {
    const Entry& entry = piece.entry;
    for (int32_t peer = 0; peer < world_; ++peer) {
      inputs_[peer].values = peer == rank_
                                 ? entry.in + entry.Begin(rank_, piece.at) * in_size
                                 : lockstep_.FilledSlot(peer) + PeerIndex(peer, rank_) * pitch +
                                       piece.offset * InputSize(peer);
    }
    if (mine_->call.kind != kAllToAll) return ReducePiece(piece, inputs_);
    for (int32_t peer = 0; peer < world_; ++peer) {
      CopyBytes(entry.out + entry.Begin(peer, piece.at) * size_, inputs_[peer].values,
                piece.length * size_, streams_output_);
    }
  });
}

void CollectiveRunner::GatherStep(uint64_t begin, uint64_t length) {
  ForEachPiece(begin, length, [&](const Piece& piece) {
    const Entry& entry = piece.entry;
    const char* own = GatherSource(rank_, entry, piece.at);
    const uint64_t bytes = entry.Length(rank_, piece.at, piece.length) * size_;
    CopyBytes(lockstep_.SlotToFill() + piece.offset * size_, own, bytes, streams_slots_);
    CopyBytes(entry.out + entry.Begin(rank_, piece.at) * size_, own, bytes, streams_output_);
  });
  lockstep_.Barrier();
  ForEachPiece(begin, length, [&](const Piece& piece) {
    for (int32_t peer = 0; peer < world_; ++peer) {
      if (peer == rank_) continue;
      CopyBytes(piece.entry.out + piece.entry.Begin(peer, piece.at) * size_,
                lockstep_.FilledSlot(peer) + piece.offset * size_,
                piece.entry.Length(peer, piece.at, piece.length) * size_, streams_output_);
    }
  });
}

void CollectiveRunner::RunWithSingleCopy() {
  const Collective::Call& call = mine_->call;
  const bool gathers = call.kind == kAllGather || call.kind == kAllToAll;
  // A rank's own part needs no peer, so it is copied in the time that the barriers would waste.
  uint64_t own = gathers ? 0 : mine_->length();
  const auto copy_own = [&](const Piece& piece) { GatherPiece(rank_, piece); };
  const auto copy_own_while_waiting = [&] {
    while (own < mine_->length() && !lockstep_.AllArrived()) {
      const uint64_t length = std::min(kBytesBetweenPolls / size_, mine_->length() - own);
      ForEachPiece(std::exchange(own, own + length), length, copy_own);
    }
  };
  lockstep_.Arrive();
  copy_own_while_waiting();
  lockstep_.Await();
  ReadTables();
  if (gathers) {
    InParallel(0, mine_->length(), [&](const Piece& piece) {
      // Each rank starts with the next and goes round, so that they do not all read the same peer.
      for (int32_t turn = 1; turn < world_; ++turn) GatherPiece((rank_ + turn) % world_, piece);
    });
  } else if (call.kind == kReduceScatter) {
    ReduceFromPeers();
  } else if (rank_ != call.root) {
    InParallel(0, mine_->length(), [&](const Piece& piece) {
      shared_.ReadPeer(call.root, piece.entry.out + piece.at * size_,
                       EntryOf(call.root, 0).out + piece.at * size_, piece.length * size_);
    });
  }
  // Keeps every buffer in place while it is read, and throws if its owner left before that.
  lockstep_.Arrive();
  InParallel(own, mine_->length(), copy_own);
  lockstep_.Await();
}

void CollectiveRunner::ReadTables() {
  const size_t entries = mine_->entries.size();
  for (int32_t peer = 0; entries > 1 && peer < world_; ++peer) {
    if (peer == rank_) continue;
    tables_[peer].resize(entries);
    shared_.ReadPeer(peer, reinterpret_cast<char*>(tables_[peer].data()),
                     reinterpret_cast<const char*>(lockstep_.Posted(peer).entries),
                     entries * sizeof(Entry));
  }
}

void CollectiveRunner::GatherPiece(int32_t from, const Piece& piece) const {
  char* to = piece.entry.out + piece.entry.Begin(from, piece.at) * size_;
  const char* source = GatherSource(from, EntryOf(from, piece.index), piece.at);
  const uint64_t bytes = piece.length * size_;
  from == rank_ ? CopyBytes(to, source, bytes, streams_output_)
                : shared_.ReadPeer(from, to, source, bytes);
}

void CollectiveRunner::ReduceFromPeers() {
  const uint64_t most = std::max<uint64_t>(PieceBytes(world_), 32 << 10);
  const uint64_t pitch = most + kCacheLine;  // Each copy is shifted by less than a line.
  InParallel(0, most / size_, [&](const Piece& piece) {
    thread_local std::vector<char> fetched;
    thread_local std::vector<Contribution> inputs;
    fetched.resize(std::max(fetched.size(), pitch * (world_ - 1)));
    inputs.resize(world_);
    const uint64_t length = piece.entry.Length(rank_, piece.at, piece.length);
    for (int32_t peer = 0; peer < world_; ++peer) {
      const char* source =
          EntryOf(peer, piece.index).in + piece.entry.Begin(rank_, piece.at) * InputSize(peer);
      inputs[peer].values = source;
      if (peer == rank_) continue;
      char* copy = fetched.data() + PeerIndex(rank_, peer) * pitch;
      // The kernel's copy is several times slower unless both ends are aligned alike.
      copy +=
          (reinterpret_cast<uintptr_t>(source) - reinterpret_cast<uintptr_t>(copy)) % kCacheLine;
      shared_.ReadPeer(peer, copy, source, length * InputSize(peer));
      inputs[peer].values = copy;
    }
    ReducePiece(piece, inputs);
  });
}

const char* CollectiveRunner::GatherSource(int32_t from, const Entry& entry, uint64_t at) const {
  const Collective::Kind kind = mine_->call.kind;
  if (kind == kAllReduce) return entry.out + entry.Begin(from, at) * size_;
  return entry.in + (kind == kAllToAll ? entry.Begin(rank_, at) : at) * size_;
}

void CollectiveRunner::ReducePiece(const Piece& piece, std::vector<Contribution>& inputs) const {
  const Collective::Call& call = mine_->call;
  for (int32_t rank = 0; rank < world_; ++rank) {
    inputs[rank].dtype = lockstep_.Posted(rank).in_dtype;
    inputs[rank].premultiplier = lockstep_.Posted(rank).premultiplier;
  }
  const uint64_t at = call.kind == kAllReduce ? piece.entry.Begin(rank_, piece.at) : piece.at;
  Reduce(piece.entry.out + at * size_, inputs, piece.entry.Length(rank_, piece.at, piece.length),
         call.dtype, call.reduction);
}

const Entry& CollectiveRunner::EntryOf(int32_t rank, size_t index) const {
  if (rank == rank_) return mine_->entries[index];
  return mine_->entries.size() == 1 ? lockstep_.Posted(rank).first : tables_[rank][index];
}

uint64_t CollectiveRunner::InputSize(int32_t rank) const {
  return ElementSize(lockstep_.Posted(rank).in_dtype);
}

}  // namespace tenon::host
