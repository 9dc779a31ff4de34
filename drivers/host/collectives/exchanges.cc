#include "drivers/host/collectives/exchanges.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>

namespace tenon::host {
namespace {

// A fraction of a ring, so that the two sides copy at the same time.
constexpr uint64_t kPieceBytes = Ring::kCapacity / 4;

bool Overlap(int32_t peer, int32_t other) {
  return peer == other || peer == TENON_ANY_SOURCE || other == TENON_ANY_SOURCE;
}

}  // namespace

Exchanges::Exchanges(const TenonCore* core, std::shared_ptr<SharedMemory> shared)
    : core_(core), shared_(std::move(shared)), peers_(shared_->world()) {}

void Exchanges::Submit(const TenonLaunch& launch, const TenonExchange& call) {
  std::list<Exchange> added(1);
  Exchange& exchange = added.front();
  for (int32_t i = 0; i < call.count; ++i) {
    const TenonTransfer& given = *call.transfers[i];
    const int32_t lowest = given.is_send || shared_->world() == 1 ? 0 : TENON_ANY_SOURCE;
    if (given.peer < lowest || given.peer >= shared_->world() || given.peer == shared_->rank()) {
      throw Error(TENON_INVALID, call.call->collective, " names rank ", given.peer,
                  ", which is no peer of rank ", shared_->rank(), " in a group of ",
                  shared_->world());
    }
    char* data = given.bytes != 0 ? static_cast<char*>(given.data->address) : nullptr;
    exchange.transfers.push_back(
        {&exchange, given.is_send != 0, given.peer, given.tag, data, given.bytes, given.source});
  }
  exchange.name = CallName::Of(*call.call);
  exchange.label = launch.label;
  exchange.in_background = !call.call->may_block;

  std::unique_lock lock(mutex_);
  shared_->ThrowIfFailed();
  if (exchange.in_background && !thread_.joinable()) {
    thread_ = StartThread("tenon-exchange", [this] { Serve(); });
  }
  exchange.earlier = launch.stream->Pending();
  for (const auto& earlier : exchange.earlier) {
    earlier->OnFinish([weak = std::weak_ptr(shared_)] {
      if (const auto shared = weak.lock()) shared->exchange_event(shared->rank()).Notify();
    });
  }
  const auto completion =
      std::make_shared<Completion>(Completion::Queue{shared_->id(), launch.stream}, ++submitted_);
  exchange.completion = completion;
  launch.stream->Add({completion});
  exchanges_.splice(exchanges_.end(), added);

  if (exchange.in_background) {
    ++in_background_;
    wanted_.notify_one();
    return shared_->exchange_event(shared_->rank()).Notify();
  }
  for (Clock::time_point poll = Clock::now() + kPollInterval; !completion->done();) {
    Advance(lock, completion.get());
    if (completion->done() || Clock::now() < poll) continue;
    poll = Clock::now() + kPollInterval;
    lock.unlock();
    const bool interrupted = core_->interrupted();
    lock.lock();
    if (interrupted && !completion->done()) {
      shared_->FailCall(exchange.name, launch.label, Error(TENON_INTERRUPTED, "interrupted"));
    }
  }
  if (completion->failure()) {
    completion->failure()->Claim();
    throw Error(completion->failure()->error());
  }
}

void Exchanges::Close() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  wanted_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Exchanges::Serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    wanted_.wait(lock, [this] { return in_background_ != 0 || closing_; });
    if (in_background_ == 0) return;
    Advance(lock, nullptr);
  }
}

void Exchanges::Advance(std::unique_lock<std::mutex>& lock, const Completion* wanted) {
  EventCount& event = shared_->exchange_event(shared_->rank());
  const uint32_t seen = event.epoch();
  current_ = &exchanges_.front();
  try {
    // Any progress may allow more, here or on the other thread that is advancing.
    if (Step()) event.Notify();
  } catch (const std::exception& error) {
    FailAll(shared_->FailCall(current_->name, current_->label.c_str(), error));
    event.Notify();
  }
  if (wanted != nullptr && wanted->done()) return;
  lock.unlock();
  event.Wait([&] { return event.epoch() != seen; }, shared_->spin());
  lock.lock();
}

bool Exchanges::Step() {
  shared_->ThrowIfFailed();
  // Before any ring is read, so that all that an absent peer sent is seen.
  NoteAbsences();
  const std::vector<Transfer*> eligible = Eligible();
  std::vector<Transfer*> unmatched;
  bool moved = false;
  for (Transfer* transfer : eligible) {
    current_ = transfer->exchange;
    if (transfer->is_send) {
      moved |= Send(*transfer);
    } else if (!transfer->matched) {
      const auto [first, last] = unclaimed_.equal_range(transfer->tag);
      const auto found = std::find_if(first, last, [&](const auto& each) {
        return Overlap(each.second->peer, transfer->peer);
      });
      if (found == last) {
        unmatched.push_back(transfer);
      } else {
        Match(unclaimed_.extract(found).mapped(), *transfer);
      }
    }
  }
  for (int32_t peer = 0; peer < shared_->world(); ++peer) moved |= Receive(peer, unmatched);
  for (const Transfer* transfer : eligible) {
    current_ = transfer->exchange;
    if (!transfer->done) CheckReachable(*transfer);
  }
  moved |= RetireFinished();
  const Clock::time_point now = Clock::now();
  for (const Exchange& exchange : exchanges_) {
    current_ = &exchange;
    CheckDeadline(exchange, now);
  }
  return moved;
}

void Exchanges::NoteAbsences() {
  const uint32_t departures = shared_->departures();
  if (departures == departures_ && Clock::now() < next_liveness_check_) return;
  departures_ = departures;
  next_liveness_check_ = Clock::now() + kPollInterval;
  for (int32_t peer = 0; peer < shared_->world(); ++peer) {
    if (!peers_[peer].absence) peers_[peer].absence = shared_->Absence(peer);
  }
}

std::vector<Exchanges::Transfer*> Exchanges::Eligible() {
  std::vector<Transfer*> eligible;
  // The direction, tag and peer of transfers that wait for their stream, and may not be overtaken.
  std::set<std::tuple<bool, int32_t, int32_t>> held;
  const auto is_held = [&](const Transfer& transfer) {
    for (auto other = held.lower_bound({transfer.is_send, transfer.tag, TENON_ANY_SOURCE});
         other != held.end(); ++other) {
      const auto& [is_send, tag, peer] = *other;
      if (is_send != transfer.is_send || tag != transfer.tag) break;
      if (Overlap(peer, transfer.peer)) return true;
    }
    return false;
  };
  for (Exchange& exchange : exchanges_) {
    current_ = &exchange;
    if (!exchange.started && MayFollow(exchange.earlier)) {
      exchange.started = true;
      exchange.deadline = shared_->NextDeadline();
    }
    for (Transfer& transfer : exchange.transfers) {
      if (transfer.done) continue;
      if (exchange.started && (transfer.matched || !is_held(transfer))) {
        eligible.push_back(&transfer);
      } else {
        held.emplace(transfer.is_send, transfer.tag, transfer.peer);
      }
    }
  }
  return eligible;
}

bool Exchanges::Send(Transfer& send) {
  Peer& peer = peers_[send.peer];
  if (peer.sending == nullptr) peer.sending = &send;
  Ring ring = shared_->ring(shared_->rank(), send.peer);
  if (peer.sending != &send || ring.room() < sizeof(Header)) return false;
  if (!send.matched) {
    // The ring would take a short message even though nobody is left to read it.
    if (const std::optional<Error> absence = shared_->Absence(send.peer)) throw Error(*absence);
    const Header header = {send.tag, send.bytes};
    ring.Write(&header, sizeof(header));
    send.matched = true;
  }
  if (const uint64_t count = std::min({send.bytes - send.moved, ring.room(), kPieceBytes})) {
    ring.Write(send.data + send.moved, count);
    send.moved += count;
  }
  send.done = send.moved == send.bytes;
  if (send.done) peer.sending = nullptr;
  send.exchange->deadline = shared_->NextDeadline();
  shared_->exchange_event(send.peer).Notify();
  return true;
}

bool Exchanges::Receive(int32_t peer, std::vector<Transfer*>& unmatched) {
  Ring ring = shared_->ring(peer, shared_->rank());
  auto& arriving = peers_[peer].arriving;
  const auto from_peer = [&](const Transfer* receive) { return Overlap(receive->peer, peer); };
  if ((!arriving && std::ranges::none_of(unmatched, from_peer)) || ring.filled() == 0) return false;
  if (!arriving) {
    Header header{};
    ring.Read(&header, sizeof(header));
    arriving = messages_.insert(messages_.end(), {peer, header});
    const auto receive = std::ranges::find_if(unmatched, [&](const Transfer* each) {
      return from_peer(each) && each->tag == header.tag;
    });
    if (receive != unmatched.end()) {
      Match(*arriving, **receive);
      unmatched.erase(receive);
    } else {
      (*arriving)->set_aside = std::make_unique_for_overwrite<char[]>(header.bytes);
      unclaimed_.emplace(header.tag, *arriving);
    }
  }
  Message& message = **arriving;
  Transfer* const receive = message.receive;
  const uint64_t left = message.header.bytes - message.received;
  if (const uint64_t count = std::min({left, ring.filled(), kPieceBytes})) {
    ring.Read((receive ? receive->data : message.set_aside.get()) + message.received, count);
    message.received += count;
  }
  if (receive) receive->exchange->deadline = shared_->NextDeadline();
  if (message.received == message.header.bytes) {
    if (receive) {
      receive->done = true;
      messages_.erase(*arriving);
    }
    arriving.reset();
  }
  shared_->exchange_event(peer).Notify();
  return true;
}

void Exchanges::Match(std::list<Message>::iterator message, Transfer& receive) {
  current_ = receive.exchange;
  if (message->header.bytes != receive.bytes) {
    throw Error(TENON_INVALID, "rank ", message->peer, " sent ", message->header.bytes,
                " bytes, but rank ", shared_->rank(), " expected ", receive.bytes,
                ". A receive must have the size of its send.");
  }
  receive.matched = true;
  receive.peer = message->peer;
  if (receive.source != nullptr) *receive.source = message->peer;
  if (message->received != 0) {
    std::memcpy(receive.data, message->set_aside.get(), message->received);
  }
  message->set_aside.reset();
  message->receive = &receive;
  if (peers_[message->peer].arriving != message) {
    receive.done = true;
    messages_.erase(message);
  }
}

void Exchanges::CheckReachable(const Transfer& transfer) const {
  const int32_t rank = shared_->rank();
  const Error* absence = nullptr;
  for (int32_t peer = 0; peer < shared_->world(); ++peer) {
    if (peer == rank || !Overlap(peer, transfer.peer)) continue;
    if (!peers_[peer].absence) return;
    if (!transfer.is_send && shared_->ring(peer, rank).filled() != 0) return;
    absence = &*peers_[peer].absence;
  }
  throw Error(*absence);
}

bool Exchanges::RetireFinished() {
  return 0 != exchanges_.remove_if([&](const Exchange& exchange) {
    if (!exchange.started || !std::ranges::all_of(exchange.transfers, &Transfer::done))
      return false;
    exchange.completion->Finish(std::nullopt);
    in_background_ -= exchange.in_background;
    return true;
  });
}

void Exchanges::CheckDeadline(const Exchange& exchange, Clock::time_point now) const {
  if (!exchange.started || now < exchange.deadline) return;
  std::vector<int32_t> missing;
  for (int32_t peer = 0; peer < shared_->world(); ++peer) {
    const auto awaits = [&](const Transfer& each) {
      return !each.done && Overlap(each.peer, peer);
    };
    if (peer != shared_->rank() && std::ranges::any_of(exchange.transfers, awaits)) {
      missing.push_back(peer);
    }
  }
  throw shared_->TimedOut(missing);
}

void Exchanges::FailAll(const Error& failure) {
  unclaimed_.clear();
  messages_.clear();
  peers_ = std::vector<Peer>(peers_.size());
  for (const Exchange& exchange : exchanges_) exchange.completion->Finish(failure);
  exchanges_.clear();
  in_background_ = 0;
}

}  // namespace tenon::host
