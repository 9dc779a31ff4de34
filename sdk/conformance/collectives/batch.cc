// The batch extension: all_gather and reduce_scatter over a list of buffers.
#include "tenon/ext/batch.h"

#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/loan.h"
#include "sdk/conformance/numbers.h"
#include "sdk/conformance/suites.h"
#include "sdk/extensions.h"

namespace tenon::conformance {
namespace {

using Counts = std::vector<uint64_t>;

// One entry, many short ones, and long ones between short ones.
std::vector<Counts> Shapes() { return {{5}, Counts(150, 3), {1, 90'001, 7, 70'000, 2}}; }

struct Entry {
  TenonBuffer out, in;
  uint64_t count, in_count;
};

TenonBatches TableOf(const Peer& peer) {
  const auto table =
      FindExtension<TenonBatches>(ExtensionsOf(peer.session.tables), TENON_EXT_BATCH);
  Need(table.has_value());
  return table.value_or(TenonBatches{});
}

// Starts the batch, and frees its description before the work can have ended.
TenonStatus Start(Peer& peer, TenonBatchFunction function, const std::vector<Entry>& entries,
                  TenonBatch batch) {
  Loan loan;
  std::vector<const TenonBatchEntry*> pointers;
  pointers.reserve(entries.size());
  for (const Entry& each : entries) {
    pointers.push_back(loan.Of(TenonBatchEntry{sizeof(TenonBatchEntry), loan.Of(each.out),
                                               loan.Of(each.in), each.count, each.in_count}));
  }
  const TenonCall call{sizeof(TenonCall), "batch", ++peer.sequence, "", peer.may_block};
  batch.size = sizeof(TenonBatch);
  batch.call = loan.Of(call);
  batch.entries = loan.List(pointers.data(), pointers.size());
  batch.count = static_cast<int32_t>(pointers.size());
  return function(peer.driver.context, peer.comm, loan.Launch(peer.launch), loan.Of(batch));
}

void Gathers(Peer& peer) {
  const TenonBatches table = TableOf(peer);
  for (const Counts& counts : Shapes()) {
    peer.may_block = !peer.may_block;
    std::vector<Entry> entries;
    for (const uint64_t count : counts) {
      const Bytes all = RandomBytes(entries.size(), peer.world * count);
      const TenonBuffer out = peer.Upload(Bytes(all.size()));
      const bool in_place = entries.size() % 2 == 1;
      const TenonBuffer in = in_place ? Offset(out, peer.rank * count) : peer.Upload(Bytes(count));
      peer.driver.Write(peer.launch, in, &all[peer.rank * count], count);
      entries.push_back({out, in, count, count});
    }
    Require(Start(peer, table.all_gather, entries, {.dtype = TENON_UINT8, .in_dtype = TENON_UINT8}),
            "all_gather of a batch");
    for (size_t i = 0; i < counts.size(); ++i) {
      const Bytes all = RandomBytes(i, peer.world * counts[i]);
      ExpectBytes(peer.Read(entries[i].out, all.size()), all,
                  Join("all_gather of entry ", i, " of ", counts.size()));
    }
  }
}

// The batch gathers the result of a sum that was called before it, on another stream.
void FollowsACollective(Peer& peer) {
  const TenonBatches table = TableOf(peer);
  constexpr uint64_t kCount = 200'000, kBytes = kCount * sizeof(int32_t);
  const Request sum = peer.Sum(1, kCount);
  const TenonBuffer all = peer.Upload(Bytes(peer.world * kBytes));
  const TenonLaunch other = peer.NewLaunch();
  Require(peer.Run(sum), "all_reduce");
  peer.may_block = false;
  Require(peer.Start(sum, &other), "all_reduce");
  Require(Start(peer, table.all_gather, {{all, sum.out, kBytes, kBytes}},
                {.dtype = TENON_UINT8, .in_dtype = TENON_UINT8}),
          "all_gather of a batch");
  peer.ExpectFirst(all, peer.world * peer.world);
  Require(peer.driver.Wait(other), "stream_wait");
}

// Small integers, whose sums every floating dtype holds exactly.
double Value(int32_t rank, size_t entry, uint64_t index) {
  return static_cast<int>(((index + 1) * 2654435761U + (rank * 31 + entry) * (index + 7)) % 31) -
         15;
}

void CheckSum(Peer& peer, const Counts& counts, TenonDtype dtype, TenonDtype in_dtype, bool pads) {
  const Under optional(pads || dtype != in_dtype ? "batch.features" : nullptr);
  std::vector<Entry> entries;
  for (const uint64_t count : counts) {
    // Short by a whole part and more, or by one element.
    const uint64_t missing = !pads ? 0 : entries.size() % 2 == 1 ? count + 1 : 1;
    std::vector<double> mine(peer.world * count - std::min(missing, peer.world * count - 1));
    for (uint64_t i = 0; i < mine.size(); ++i) mine[i] = Value(peer.rank, entries.size(), i);
    entries.push_back({peer.Upload(Bytes(count * SizeOf(dtype), -1)),
                       peer.Upload(Encode(mine, in_dtype)), count, mine.size()});
  }
  const std::string what = Join("reduce_scatter of a batch from ", NameOf(in_dtype), " to ",
                                NameOf(dtype), pads ? " with short inputs" : "");
  Require(Start(peer, TableOf(peer).reduce_scatter, entries,
                {.dtype = dtype, .in_dtype = in_dtype, .reduction = TENON_SUM}),
          what);
  for (size_t i = 0; i < counts.size(); ++i) {
    const auto found = Decode(peer.Read(entries[i].out, counts[i] * SizeOf(dtype)), dtype);
    for (uint64_t at = 0; at < counts[i]; ++at) {
      const uint64_t index = peer.rank * counts[i] + at;
      double sum = 0;
      for (int32_t rank = 0; rank < peer.world && index < entries[i].in_count; ++rank) {
        sum += Value(rank, i, index);
      }
      if (found[at] == sum) continue;
      Expect(false, what, ": element ", at, " of entry ", i, " is ", found[at], ", and should be ",
             sum);
    }
  }
}

void Reduces(Peer& peer) {
  const uint64_t features = TableOf(peer).features;
  const bool pads = (features & TENON_BATCH_PADS) != 0;
  for (const Counts& counts : Shapes()) {
    peer.may_block = !peer.may_block;
    CheckSum(peer, counts, TENON_FLOAT32, TENON_FLOAT32, false);
    CheckSum(peer, counts, TENON_BFLOAT16, TENON_BFLOAT16, pads);
    if ((features & TENON_BATCH_WIDENS) == 0) continue;
    constexpr TenonDtype kByRank[] = {TENON_BFLOAT16, TENON_FLOAT32, TENON_FLOAT16};
    CheckSum(peer, counts, TENON_FLOAT32, kByRank[peer.rank % 3], pads);
  }
}

}  // namespace

Checks BatchChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.batch_gathers", Gathers, {1, 2, 3});
  AddGroupChecks(checks, "collective.batch_reduces", Reduces, {1, 2, 3});
  AddGroupChecks(checks, "collective.batch_in_order", FollowsACollective, {2});
  return checks;
}

}  // namespace tenon::conformance
