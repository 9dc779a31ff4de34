#include "distributed/transport/gloo/greeting.h"

#include <c10/util/StringUtil.h>
#include <c10/util/hash.h>

#include "device/driver/interrupt.h"

namespace tenon {
namespace {

uint64_t Digest(uint64_t from, uint64_t to, uint64_t bytes) {
  return c10::twang_mix64(c10::twang_mix64(from << 32 | to) + bytes);
}

Greeting::Header Saying(const std::string& text) {
  Greeting::Header header = {};
  text.copy(header.call, sizeof(header.call) - 1);
  return header;
}

}  // namespace

void AwaitAll(Wire& wire, std::span<Transfer> transfers) {
  for (Transfer& transfer : transfers) {
    while (!wire.Await(transfer)) {
      wire.ThrowIfFailed();
      std::ranges::for_each(transfers, Wire::Check);
      ThrowIfInterrupted();
    }
  }
}

Greeting::Greeting(Wire& wire, BufferPool& pool, const Intent& intent, std::span<const Region> sent,
                   std::span<const Region> expected)
    : wire_(wire),
      inbox_(pool.Take()),
      outbox_(pool.Take()),
      expected_(expected),
      item_size_(intent.item_size) {
  Header own = Saying(intent.call);
  own.whole_bytes = intent.whole_bytes;
  own.factor = intent.factor;
  own.wants_result = intent.wants_result;
  const int rank = wire.rank();
  for (int peer = 0; peer < wire.world(); ++peer) {
    if (peer == rank) continue;
    own.balance += Digest(rank, peer, sent[peer].bytes) - Digest(peer, rank, expected[peer].bytes);
  }
  Start(own, sent);
}

void Greeting::Start(Header own, std::span<const Region> sent) {
  const int rank = wire_.rank(), world = wire_.world();
  std::memcpy(Slot(inbox_, rank), &own, sizeof(own));
  transfers_.clear();
  transfers_.reserve(2 * static_cast<size_t>(world));
  for (int distance = 1; distance < world; ++distance) {
    const int peer = (rank + world - distance) % world;
    transfers_.push_back(
        wire_.Receive(peer, kGreetingLane, Slot(inbox_, peer), sizeof(Header) + Capacity(world)));
  }
  const Region* previous = nullptr;
  char* message = nullptr;
  for (int distance = 1; distance < world; ++distance) {
    const int peer = (rank + distance) % world;
    const size_t carried = Carries(sent[peer].bytes) ? sent[peer].bytes : 0;
    if (previous == nullptr || !previous->SameAs(sent[peer])) {
      previous = &sent[peer];
      message = Slot(outbox_, peer);
      own.sent_bytes = sent[peer].bytes;
      std::memcpy(message, &own, sizeof(own));
      Region::OnHost(message + sizeof(own), carried).CopyFrom(sent[peer]);
    }
    transfers_.push_back(wire_.Send(peer, kGreetingLane, message, sizeof(own) + carried));
  }
}

// It waits for its own sends before it judges, so that no peer is left without the evidence.
void Greeting::Finish() {
  if (finished_) return;
  AwaitAll(wire_, transfers_);
  if (const std::string mismatch = FindMismatch(); !mismatch.empty()) {
    wire_.FailWithMismatch(mismatch);
    wire_.ThrowIfFailed();
  }
  finished_ = true;
}

std::string Greeting::FindMismatch() {
  const Header& first = header(0);
  uint64_t balance = first.balance;
  for (int rank = 1; rank < wire_.world(); ++rank) {
    const Header& other = header(rank);
    balance += other.balance;
    const bool look_alike = std::strcmp(first.call, other.call) == 0;
    if (look_alike && first.whole_bytes == other.whole_bytes) continue;
    const auto describe = [&](const Header& each) {
      return look_alike ? c10::str(each.call, " on ", each.whole_bytes, " bytes") : each.call;
    };
    return c10::str("rank 0 called ", describe(first), ", but rank ", rank, " called ",
                    describe(other), ". Every rank must make the same call.");
  }
  return balance == 0 ? "" : NameWrongSplit();
}

// Only the receiver knows both sides, so the ranks take a second round to tell each other.
std::string Greeting::NameWrongSplit() {
  std::string complaint;
  for (int from = 0; from < wire_.world() && complaint.empty(); ++from) {
    if (from == wire_.rank() || header(from).sent_bytes == expected_[from].bytes) continue;
    complaint =
        c10::str("rank ", from, " sends ", header(from).sent_bytes / item_size_, " values to rank ",
                 wire_.rank(), ", which expects ", expected_[from].bytes / item_size_);
  }
  Start(Saying(complaint), std::vector<Region>(wire_.world()));
  AwaitAll(wire_, transfers_);
  int rank = 0;
  while (rank + 1 < wire_.world() && header(rank).call[0] == '\0') ++rank;
  return c10::str(header(rank).call, ". The splits of the ranks must agree.");
}

}  // namespace tenon
