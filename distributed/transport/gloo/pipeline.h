// One collective's transfers, a few at a time, so that its memory does not depend on its size.
//
// A step sends at most one piece and receives at most one. Steps end in the order in which they
// were added. All ranks add them in one order, in which a send and its receive share a step, so the
// earliest unfinished step has always begun on both sides.
//
// The first steps travel beside the greeting, before the ranks know that they agree. So until then
// every receive has room for a whole piece, and no step ends.
#ifndef TENON_DISTRIBUTED_TRANSPORT_GLOO_PIPELINE_H_
#define TENON_DISTRIBUTED_TRANSPORT_GLOO_PIPELINE_H_

#include <array>
#include <deque>
#include <functional>

#include "distributed/transport/gloo/greeting.h"

namespace tenon {

// A region, and the buffer that holds it if it is not the user's.
struct Held {
  Region region;
  Buffer buffer = nullptr;
};

class Pipeline {
 public:
  struct Step {
    size_t piece;   // Its index in the regions that it was cut from.
    bool is_first;  // Whether it belongs to the phase that the greeting describes.
    int to;
    Held sent;
    int from;
    Region received;
    // If it is set, it gets the bytes, and `received` only gives their number.
    std::function<void(const char*)> consume = nullptr;
  };

  Pipeline(Wire& wire, BufferPool& pool, Greeting& greeting)
      : wire_(wire), pool_(pool), greeting_(greeting) {}

  // May wait for earlier steps. An empty region stands for no transfer.
  void Add(Step step);
  // Runs `action` once the steps so far have ended. Returns a mark for FinishThrough.
  size_t Then(std::function<void()> action);
  void FinishThrough(size_t mark);
  void Finish() {
    FinishThrough(Then([] {}));
  }

  // The piece's bytes on the host.
  Held Read(const Region& piece);

 private:
  struct Running {
    std::function<void()> end;
    Buffer sent = nullptr, landing = nullptr;
    std::array<Transfer, 2> transfers = {};  // Last, so that they are dropped before their memory.
  };

  void FinishOldest();

  Wire& wire_;
  BufferPool& pool_;
  Greeting& greeting_;
  // One piece often goes to every peer in turn.
  Region last_read_;
  Held last_copy_;
  std::deque<Running> running_;
  size_t ended_ = 0;
  int in_flight_ = 0;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_TRANSPORT_GLOO_PIPELINE_H_
