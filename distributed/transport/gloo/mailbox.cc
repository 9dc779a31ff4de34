#include "distributed/transport/gloo/mailbox.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstring>

#include "device/driver/errors.h"
#include "device/driver/interrupt.h"
#include "distributed/transport/gloo/inbox.h"

namespace tenon {
namespace {

// The most that a rank keeps of unmatched sends: from all peers together, and from one.
constexpr size_t kAllCredit = 4 << 20, kMostCredit = 256 << 10;
constexpr size_t kLargestSmallSend = Inbox::kCapacity / 2;
// Gloo searches its pending transfers one by one.
constexpr int kMostAccepted = 32;
// By this many checks after a peer has closed, its last frames have been read.
constexpr int kMostDoubts = 10;

// Its entries in the matcher count too.
size_t CostOf(size_t bytes) { return bytes + 256; }

}  // namespace

Mailbox::Mailbox(const std::shared_ptr<Wire>& wire)
    : wire_(wire),
      frames_(std::make_shared<Finisher>(wire)),
      transfers_(std::make_shared<Finisher>(wire)),
      full_credit_(std::min(kAllCredit / wire->world(), kMostCredit)) {}

std::shared_ptr<Mailbox> Mailbox::Open(const std::shared_ptr<Wire>& wire) {
  auto mailbox = std::make_shared<Mailbox>(wire);
  if (wire->world() > 1) wire->StartThread([mailbox] { mailbox->Serve(); });
  return mailbox;
}

void Mailbox::Locked(c10::function_ref<void()> action) {
  const Completion::Deferral deferral;
  const std::scoped_lock lock(mutex_);
  if (wire_->failed()) return;
  try {
    action();
    for (const int rank : std::exchange(to_write_, {})) WriteFrame(rank);
    if (deaf_ && !waiting_.empty()) wire_->Fail(*deaf_);
  } catch (const std::exception& error) {
    wire_->Fail(MessageOf(error));
  }
}

Mailbox::Peer& Mailbox::PeerOf(int rank) {
  const auto known = peers_.find(rank);
  return (known != peers_.end() ? known : peers_.emplace(rank, Peer{full_credit_}).first)->second;
}

void Mailbox::CountWaiting(int rank, int change) {
  int64_t& count = waiting_[rank];
  count += change;
  if (count == 0) waiting_.erase(rank);
}

// ---- Writing

void Mailbox::Post(std::vector<Letter> letters) {
  Locked([&] {
    for (Letter& letter : letters) {
      if (letter.is_send) {
        PostSend(std::move(letter));
      } else if (const int rank = letter.peer; const auto arrival = matcher_.Post(letter)) {
        Deliver(std::move(letter), *arrival);
      } else {
        CountWaiting(rank, 1);
      }
    }
  });
}

void Mailbox::PostSend(Letter letter) {
  const int rank = letter.peer;
  Peer& peer = PeerOf(rank);
  Record record{Record::kData, letter.tag, letter.data.size()};
  if (record.bytes <= kLargestSmallSend && CostOf(record.bytes) <= peer.credit) {
    peer.credit -= CostOf(record.bytes);
    unflushed_.insert(rank);
    return Queue(rank, record, std::move(letter));
  }
  record.kind = Record::kOffer;
  record.number = ++offers_;
  peer.offered.emplace(record.number, std::move(letter));
  CountWaiting(rank, 1);
  Queue(rank, record, {});
}

void Mailbox::Notify(int peer, uint64_t count) {
  Locked([&] {
    PeerOf(peer).notice = count;
    unflushed_.insert(peer);
    to_write_.insert(peer);
  });
}

void Mailbox::Queue(int rank, Record record, Letter letter) {
  PeerOf(rank).outgoing.emplace_back(record, std::move(letter));
  to_write_.insert(rank);
}

void Mailbox::WriteFrame(int rank) {
  Peer& peer = PeerOf(rank);
  while (!peer.writing && (peer.notice || !peer.outgoing.empty())) {
    std::string content;
    std::vector<Letter> carried;
    const auto append = [&](const Record& record) {
      content.append(reinterpret_cast<const char*>(&record), sizeof(record));
    };
    if (peer.notice) append({.kind = Record::kNotice, .number = *peer.notice});
    peer.notice.reset();
    for (; !peer.outgoing.empty(); peer.outgoing.pop_front()) {
      auto& [record, letter] = peer.outgoing.front();
      if (content.size() + sizeof(record) + letter.data.size() > Inbox::kCapacity) break;
      append(record);
      content.append(letter.data.begin(), letter.data.end());
      if (record.kind == Record::kData) carried.push_back(std::move(letter));
    }
    const auto frame = std::make_shared<std::string>(Inbox::Wrap(content));
    Transfer transfer;
    // A lost frame matters here only if it carries sends. CheckPeers sees to those that wait.
    try {
      transfer = wire_->Send(rank, kFrameLane, frame->data(), frame->size());
    } catch (const PeerLost& lost) {
      if (!carried.empty()) return wire_->Fail(lost.what());
      continue;
    }
    peer.writing = true;
    ++writing_;
    frames_->Add(std::move(transfer), [this, self = shared_from_this(), rank, frame,
                                       carried = std::move(carried)](const PeerLost* lost) {
      if (lost != nullptr && !carried.empty()) wire_->Fail(lost->what());
      Locked([&] {
        PeerOf(rank).writing = false;
        to_write_.insert(rank);
        if (--writing_ == 0) drained_.notify_all();
      });
    });
  }
}

void Mailbox::Drain(std::chrono::milliseconds limit) {
  Locked([&] {
    for (const int rank : unflushed_) Queue(rank, {.kind = Record::kFlush}, {});
  });
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::unique_lock lock(mutex_);
  // Nothing announces the loss of a peer.
  while (!wire_->failed() && std::chrono::steady_clock::now() < deadline) {
    std::erase_if(unflushed_, [&](int rank) { return wire_->Loss(rank).has_value(); });
    if (writing_ == 0 && unflushed_.empty()) return;
    drained_.wait_for(lock, std::chrono::milliseconds(2));
  }
}

// ---- Matched messages

void Mailbox::Deliver(Letter letter, const Arrival& arrival) {
  const int rank = arrival.peer;
  const size_t bytes = arrival.record.bytes;
  if (bytes != letter.data.size()) {
    return wire_->FailWithMismatch(c10::str("rank ", rank, " sent ", bytes, " bytes, but rank ",
                                            wire_->rank(), " expected ", letter.data.size(),
                                            ". A receive must have the size of its send."));
  }
  if (letter.source != nullptr) *letter.source = rank;
  letter.peer = rank;
  Peer& peer = PeerOf(rank);
  if (arrival.record.kind == Record::kOffer) {
    peer.to_accept.emplace_back(arrival.record.number, std::move(letter));
    return AcceptMore(rank);
  }
  std::ranges::copy(arrival.data, letter.data.begin());
  peer.owed += CostOf(bytes);
  if (peer.owed < full_credit_ / 4) return;
  Queue(rank, {.kind = Record::kCredit, .bytes = std::exchange(peer.owed, 0)}, {});
}

// The sender starts its transfers in the order of these records, so each meets its own receive.
void Mailbox::AcceptMore(int rank) {
  Peer& peer = PeerOf(rank);
  for (; !peer.to_accept.empty() && peer.accepted < kMostAccepted; peer.to_accept.pop_front()) {
    const auto& [number, letter] = peer.to_accept.front();
    Finish(wire_->Receive(rank, kMessageLane, letter.data.data(), letter.data.size()), letter);
    ++peer.accepted;
    Queue(rank, {.kind = Record::kAccept, .number = number}, {});
  }
}

void Mailbox::Finish(Transfer transfer, const Letter& letter) {
  transfers_->Add(std::move(transfer),
                  [this, self = shared_from_this(), letter](const PeerLost* lost) {
                    if (lost != nullptr) return wire_->Fail(lost->what());
                    if (letter.is_send) return;
                    Locked([&] {
                      --PeerOf(letter.peer).accepted;
                      AcceptMore(letter.peer);
                    });
                  });
}

// ---- Reading

void Mailbox::Listen(OnNotice on_notice) {
  std::unique_lock lock(mutex_);
  // These go first, and a notice that comes meanwhile joins them, so that counts stay in order.
  while (!unheard_.empty()) {
    const std::map<int, uint64_t> early = std::exchange(unheard_, {});
    lock.unlock();
    for (const auto& [rank, count] : early) on_notice(rank, count);
    lock.lock();
  }
  on_notice_ = std::make_shared<OnNotice>(std::move(on_notice));
}

void Mailbox::OnFrame(int rank, std::string_view content) {
  std::shared_ptr<OnNotice> listener;
  uint64_t count = 0;
  Locked([&] {
    Peer& peer = PeerOf(rank);
    while (!content.empty() && !wire_->failed()) {
      Record record{};
      std::memcpy(&record, content.data(), sizeof(record));
      const auto data =
          content.substr(sizeof(record), record.kind == Record::kData ? record.bytes : 0);
      content.remove_prefix(sizeof(record) + data.size());
      if (record.kind == Record::kCredit) {
        peer.credit += record.bytes;
      } else if (record.kind == Record::kFlush) {
        Queue(rank, {.kind = Record::kFlushed}, {});
      } else if (record.kind == Record::kFlushed) {
        unflushed_.erase(rank);
        drained_.notify_all();
      } else if (record.kind == Record::kNotice) {
        count = record.number;
        listener = on_notice_;
        if (!listener) unheard_[rank] = count;
      } else if (record.kind == Record::kAccept) {
        const Letter& letter = peer.offered.at(record.number);
        Finish(wire_->Send(rank, kMessageLane, letter.data.data(), letter.data.size()), letter);
        peer.offered.erase(record.number);
        CountWaiting(rank, -1);
      } else if (Arrival arrival{rank, record.tag, record, std::string(data)};
                 auto letter = matcher_.Arrive(arrival)) {
        CountWaiting(letter->peer, -1);
        Deliver(std::move(*letter), arrival);
      }
    }
  });
  if (listener) (*listener)(rank, count);
}

// A receive from any source can go on while any peer is left.
void Mailbox::CheckPeers() {
  for (const auto& [awaited, count] : waiting_) {
    const bool any = awaited == TENON_ANY_SOURCE;
    std::optional<std::string> loss;
    for (int rank = any ? 0 : awaited; rank < (any ? wire_->world() : awaited + 1); ++rank) {
      if (rank == wire_->rank()) continue;
      loss = wire_->Loss(rank);
      if (!loss) break;
    }
    if (loss && ++doubts_[awaited] > kMostDoubts) return wire_->Fail(*loss);
  }
}

void Mailbox::ReadFrames() {
  using Clock = std::chrono::steady_clock;
  Inbox inbox(*wire_);
  Clock::time_point checked;
  while (inbox.Read([this](int rank, std::string_view content) { OnFrame(rank, content); })) {
    if (wire_->failed()) return;
    if (Clock::now() - checked < kWaitSlice / 2) continue;
    checked = Clock::now();
    Locked([&] { CheckPeers(); });
  }
  std::optional<std::string> loss;
  for (int rank = 0; rank < wire_->world() && !loss; ++rank) {
    if (rank != wire_->rank()) loss = wire_->Loss(rank);
  }
  Locked([&] { deaf_ = loss.value_or("a connection has closed") + " in the middle of a message"; });
}

void Mailbox::Serve() {
  try {
    ReadFrames();
  } catch (const std::exception& error) {
    wire_->Fail(MessageOf(error));
  }
  wire_->AwaitFailure();
  std::unique_lock lock(mutex_);
  const auto abandoned = std::tuple(std::exchange(peers_, {}), std::exchange(matcher_, {}));
  drained_.notify_all();
  lock.unlock();
}

}  // namespace tenon
