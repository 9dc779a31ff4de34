// Frames from all peers, for one thread to read. A frame is a short message of the mailbox's.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_INBOX_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_INBOX_H_

#include <c10/util/FunctionRef.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "distributed/transport/gloo/wire.h"

namespace tenon {

// Receives from any source are posted ahead, and Gloo gives each to the first peer that announces a
// frame. If that peer freezes before it has written the frame, the receive is set aside, so that
// the other peers are not held up.
class Inbox {
 public:
  // The most that a frame's content may take.
  static constexpr size_t kCapacity = 64 << 10;
  // The frame for `content`: its length, the content, and a byte that is not zero.
  static std::string Wrap(std::string_view content);

  explicit Inbox(Wire& wire) : wire_(wire) {}

  // Waits for a frame or a tick, and hands over what has come, in order for each peer. Returns
  // false if no frame can ever come again: after a peer has closed with a frame announced and no
  // receive posted for it, Gloo refuses every receive from any source.
  bool Read(c10::function_ref<void(int peer, std::string_view content)> on_frame);

 private:
  struct Slot {
    std::unique_ptr<char[]> bytes;  // Zero, but for what Gloo has written.
    Transfer transfer = {};
    int overtaken = 0;  // The ticks at which a later slot had its frame.
  };

  static bool LooksWhole(const Slot& slot);
  void Replenish();

  Wire& wire_;
  std::list<Slot> posted_, aside_, spare_;
  std::optional<Wire::Ticks> ticks_;  // While any is set aside.
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_INBOX_H_
