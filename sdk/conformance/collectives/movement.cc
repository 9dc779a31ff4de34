// The collectives that only move bytes: all_gather, broadcast and all_to_all.
#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

Bytes Part(const Bytes& whole, int32_t index, size_t size) {
  return {whole.begin() + index * size, whole.begin() + (index + 1) * size};
}

void MovesBytes(Peer& peer) {
  const int32_t world = peer.world;
  for (const uint64_t count : {0, 1, 1001, 300'001}) {
    peer.may_block = count % 1000 == 1;
    const Bytes all = RandomBytes(count, world * count), mine = Part(all, peer.rank, count);
    const TenonBuffer apart = peer.Upload(mine);
    for (const bool in_place : {false, true}) {
      const Under gathering("collective.all_gather");
      const TenonBuffer out = peer.Upload(Bytes(all.size()));
      const TenonBuffer in = in_place ? Offset(out, peer.rank * count) : apart;
      peer.driver.Write(peer.launch, in, mine.data(), count);
      Require(peer.Run(Request{&TenonCollectives::all_gather, out, in, count}), "all_gather");
      ExpectBytes(peer.Read(out, all.size()), all, in_place ? "in-place all_gather" : "all_gather");
    }

    Require(peer.Run(Request{.function = &TenonCollectives::broadcast,
                             .out = apart,
                             .count = count,
                             .root = world - 1}),
            "broadcast");
    ExpectBytes(peer.Read(apart, count), Part(all, world - 1, count), "broadcast");

    if (peer.driver.collectives->all_to_all == nullptr) continue;
    const Under trading("collective.all_to_all");
    const TenonBuffer in = peer.Upload(RandomBytes(peer.rank, all.size())),
                      out = peer.Upload(Bytes(all.size()));
    Require(peer.Run(Request{&TenonCollectives::all_to_all, out, in, count}), "all_to_all");
    const Bytes found = peer.Read(out, all.size());
    for (int32_t from = 0; from < world; ++from) {
      ExpectBytes(Part(found, from, count), Part(RandomBytes(from, all.size()), peer.rank, count),
                  "all_to_all");
    }
  }
}

}  // namespace

Checks MovementChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.moves_bytes", MovesBytes, {1, 2, 3});
  return checks;
}

}  // namespace tenon::conformance
