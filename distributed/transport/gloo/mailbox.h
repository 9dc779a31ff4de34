// Sends and receives, in any number, on a fixed number of threads.
//
// Gloo needs a thread for each wait, and must not be given a receive of the wrong size. So messages
// are matched here, and Gloo sees only those that both sides are ready for. Ranks tell each other
// of their messages in records, which travel in frames, one at a time to each peer:
// - A small send rides in its record, and ends when that is written. The receiver keeps it until it
//   is matched. Each sender has a fixed credit for such sends, which the receiver gives back.
// - Any other send is an offer. The receiver accepts it once it is matched, and the data then goes
//   straight from one tensor to the other.
//
// One thread reads the frames. While messages are on their way, two more wait for the transfers.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_MAILBOX_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_MAILBOX_H_

#include <c10/util/FunctionRef.h>

#include <deque>
#include <map>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "distributed/transport/gloo/completion.h"
#include "distributed/transport/gloo/finisher.h"
#include "distributed/transport/gloo/matcher.h"

namespace tenon {

// A send or a receive. It has ended when it is dropped, and succeeded unless the wire has failed.
struct Letter {
  bool is_send = false;
  int peer = 0, tag = 0;
  std::span<char> data = {};
  int32_t* source = nullptr;
  std::shared_ptr<Completion> completion = nullptr;
};

class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  using OnNotice = std::function<void(int peer, uint64_t count)>;

  // It lasts until the wire fails.
  static std::shared_ptr<Mailbox> Open(const std::shared_ptr<Wire>& wire);
  explicit Mailbox(const std::shared_ptr<Wire>& wire);

  // The caller holds Ticks until the letters have ended.
  void Post(std::vector<Letter> letters);
  void Listen(OnNotice on_notice);
  void Notify(int peer, uint64_t count);
  // Waits until every frame has been written, and the peers have read those that matter. A peer's
  // write to a connection that has closed would reset it, and lose what was still on its way.
  void Drain(std::chrono::milliseconds limit);

 private:
  struct Record {
    enum Kind : int32_t { kData, kOffer, kAccept, kCredit, kNotice, kFlush, kFlushed };

    Kind kind;
    int32_t tag = 0;
    uint64_t bytes = 0;
    uint64_t number = 0;  // Of the offer, or the notice's count.
  };

  struct Arrival {
    int peer, tag;
    Record record;
    std::string data;
  };

  struct Peer {
    size_t credit;
    size_t owed = 0;  // Of its credit.
    std::deque<std::pair<Record, Letter>> outgoing = {};
    std::optional<uint64_t> notice = {};
    bool writing = false;
    std::map<uint64_t, Letter> offered = {};
    std::deque<std::pair<uint64_t, Letter>> to_accept = {};
    int accepted = 0;  // Of those whose data is on its way.
  };

  // Runs `action` under the lock, unless the wire has failed. An exception fails it.
  void Locked(c10::function_ref<void()> action);
  void Serve();
  void ReadFrames();
  void OnFrame(int rank, std::string_view content);

  // These need the lock. Locked writes the frames that they leave to be written.
  Peer& PeerOf(int rank);
  void Queue(int rank, Record record, Letter letter);
  void PostSend(Letter letter);
  void Deliver(Letter letter, const Arrival& arrival);
  void AcceptMore(int rank);
  void Finish(Transfer transfer, const Letter& letter);
  void WriteFrame(int rank);
  void CountWaiting(int rank, int change);
  void CheckPeers();

  const std::shared_ptr<Wire> wire_;
  const std::shared_ptr<Finisher> frames_, transfers_;
  const size_t full_credit_;

  std::mutex mutex_;
  std::condition_variable drained_;
  std::map<int, Peer> peers_;
  std::set<int> to_write_;
  int writing_ = 0;
  std::set<int> unflushed_;  // The peers that were sent data or a notice.
  Matcher<Letter, Arrival> matcher_;
  uint64_t offers_ = 0;
  // By peer or TENON_ANY_SOURCE: the letters that need a frame from it, and the checks that have
  // found it closed.
  std::map<int, int64_t> waiting_;
  std::map<int, int> doubts_;
  std::optional<std::string> deaf_;  // Why no frame can come.
  std::shared_ptr<OnNotice> on_notice_;
  std::map<int, uint64_t> unheard_;  // Notices from before Listen.
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_MAILBOX_H_
