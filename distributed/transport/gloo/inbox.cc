#include "distributed/transport/gloo/inbox.h"

#include <tenon/driver.h>

#include <algorithm>
#include <cstring>

namespace tenon {
namespace {

using Length = uint32_t;

constexpr size_t kPosted = 4;
constexpr size_t kSlotBytes = sizeof(Length) + Inbox::kCapacity + 1;

// Gloo's thread may be writing there.
template <typename T>
T Peek(char* at) {
  return std::atomic_ref(*reinterpret_cast<T*>(at)).load(std::memory_order_acquire);
}

}  // namespace

std::string Inbox::Wrap(std::string_view content) {
  const auto length = static_cast<Length>(content.size());
  std::string frame;
  frame.reserve(sizeof(length) + length + 1);
  frame.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(content).append("!");
  return frame;
}

// Gloo cannot be asked whether a receive is complete. This says whether it is worth waiting for.
bool Inbox::LooksWhole(const Slot& slot) {
  const size_t length = std::min<size_t>(Peek<Length>(slot.bytes.get()), kCapacity);
  return length != 0 && Peek<char>(slot.bytes.get() + sizeof(Length) + length) != 0;
}

void Inbox::Replenish() {
  while (posted_.size() < kPosted) {
    if (spare_.empty()) spare_.push_back({std::make_unique<char[]>(kSlotBytes)});
    Slot& slot = spare_.front();
    try {
      slot.transfer = wire_.Receive(TENON_ANY_SOURCE, kFrameLane, slot.bytes.get(), kSlotBytes);
    } catch (const PeerLost&) {
      return;
    }
    slot.overtaken = 0;
    posted_.splice(posted_.end(), spare_, spare_.begin());
  }
}

bool Inbox::Read(c10::function_ref<void(int, std::string_view)> on_frame) {
  Replenish();
  if (posted_.empty()) return false;
  const auto hand_over = [&](std::list<Slot>& list, std::list<Slot>::iterator slot) {
    const auto length = Peek<Length>(slot->bytes.get());
    on_frame(slot->transfer.peer, {slot->bytes.get() + sizeof(length), length});
    std::memset(slot->bytes.get(), 0, sizeof(length) + length + 1);
    spare_.splice(spare_.end(), list, slot);
  };
  bool arrived = false;
  try {
    arrived = wire_.Await(posted_.front().transfer);
  } catch (const PeerLost&) {
    posted_.pop_front();
    return true;
  }
  // If one of these is from the same peer, it came first.
  for (auto next = aside_.begin(); next != aside_.end();) {
    const auto slot = next++;
    try {
      if (LooksWhole(*slot)) {
        while (!wire_.Await(slot->transfer)) wire_.ThrowIfFailed();
        hand_over(aside_, slot);
      } else {
        Wire::Check(slot->transfer);
      }
    } catch (const PeerLost&) {
      aside_.erase(slot);
    }
  }
  if (arrived) {
    hand_over(posted_, posted_.begin());
  } else if (std::any_of(std::next(posted_.begin()), posted_.end(), LooksWhole) &&
             ++posted_.front().overtaken > 1) {
    aside_.splice(aside_.end(), posted_, posted_.begin());
    if (!ticks_) ticks_.emplace(wire_);
  }
  if (aside_.empty()) ticks_.reset();
  return true;
}

}  // namespace tenon
