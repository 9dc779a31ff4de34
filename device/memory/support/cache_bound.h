// How much a cache may reserve: twice the most that was ever in use, plus a slack.
//
// At the bound, a cache splits a larger free segment if it has one, and otherwise releases free
// segments to make room. Each release then trades smaller segments for a larger one, so a loop that
// repeats its requests soon stops calling the driver, unless max_split_size_mb forbids the split.
//
// The rest of a split segment is stranded: it cannot be released. The bound has room for one peak
// of that, so past it a small block is refused a large segment, which is released instead. A loop
// could go round that way for ever. So when the very same refusal comes again, more may be
// stranded, even at the cost of the bound.
#ifndef TENON_DEVICE_MEMORY_SUPPORT_CACHE_BOUND_H_
#define TENON_DEVICE_MEMORY_SUPPORT_CACHE_BOUND_H_

#include <algorithm>
#include <cstddef>
#include <set>
#include <utility>

namespace tenon {

// It has a peak of its own, since programs reset that of the statistics at will. Sizes are in
// bytes.
class CacheBound {
 public:
  explicit CacheBound(size_t slack = 0) : slack_(slack) {}

  void set_slack(size_t slack) { slack_ = slack; }
  void NoteUse(size_t in_use) { peak_ = std::max(peak_, in_use); }

  // For a cache that has been emptied.
  void Reset(size_t in_use) {
    peak_ = in_use;
    extra_stranded_ = 0;
    refusals_.clear();
  }

  size_t MostReserved(size_t in_use) const { return 2 * std::max(peak_, in_use) + slack_; }
  // Whether a block may be cut from a whole segment, of which `spare` would be left.
  bool MaySplit(size_t wanted, size_t spare, size_t stranded) const {
    return spare <= 3 * wanted || stranded + spare <= peak_ + slack_ + extra_stranded_;
  }

  // The two sizes together stand for a place in the program.
  void NoteRefusal(size_t wanted, size_t in_use) {
    if (refusals_.size() == kRefusalsKept) refusals_.clear();
    if (!refusals_.emplace(wanted, in_use).second) extra_stranded_ += peak_ / 4;
  }

 private:
  static constexpr size_t kRefusalsKept = 4096;

  size_t slack_;
  size_t peak_ = 0;
  size_t extra_stranded_ = 0;
  std::set<std::pair<size_t, size_t>> refusals_;
};

}  // namespace tenon

#endif  // TENON_DEVICE_MEMORY_SUPPORT_CACHE_BOUND_H_
