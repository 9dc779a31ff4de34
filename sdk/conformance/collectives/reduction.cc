// The results of all_reduce and reduce_scatter.
#include <algorithm>
#include <cmath>

#include "sdk/conformance/collectives/peer.h"
#include "sdk/conformance/numbers.h"
#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

// Small integers, so that float32 holds every sum and product exactly while 16 bits do not. Where
// a driver may round at each step, float16's products must not overflow on the way.
double Value(const Peer& peer, int32_t rank, uint64_t index, TenonDtype dtype) {
  const int range = IsHalf(dtype) && !peer.session.strict ? 15 : 61;
  const int value = ((index + 1) * 2654435761U + rank * 40503 * (index + 7)) % range;
  return dtype == TENON_UINT8 ? value : value - range / 2;
}

double Reduced(const Peer& peer, uint64_t index, TenonDtype dtype, int32_t reduction) {
  double result = Value(peer, 0, index, dtype) * (reduction == TENON_PREMUL_SUM ? 0.5 : 1);
  for (int32_t rank = 1; rank < peer.world; ++rank) {
    const double value = Value(peer, rank, index, dtype);
    const int64_t a = result, b = value;
    result = reduction == TENON_PRODUCT      ? result * value
             : reduction == TENON_MIN        ? std::min(result, value)
             : reduction == TENON_MAX        ? std::max(result, value)
             : reduction == TENON_PREMUL_SUM ? result + (rank + 0.5) * value
             : reduction == TENON_BAND       ? a & b
             : reduction == TENON_BOR        ? a | b
             : reduction == TENON_BXOR       ? a ^ b
                                             : result + value;
  }
  return reduction == TENON_AVG ? result / peer.world : result;
}

bool Offers(const Rank& rank, TenonDtype dtype, int32_t reduction) {
  if (dtype == TENON_INT16 && !(rank.features & TENON_HAS_INT16)) return false;
  if (reduction == TENON_AVG) return IsFloating(dtype) && rank.features & TENON_HAS_AVG;
  if (reduction == TENON_PREMUL_SUM)
    return IsFloating(dtype) && rank.features & TENON_HAS_PREMUL_SUM;
  return reduction < TENON_BAND || (IsWhole(dtype) && rank.features & TENON_HAS_BITWISE);
}

void CheckReduction(Peer& peer, bool scatters, bool in_place, uint64_t count, TenonDtype dtype,
                    int32_t reduction) {
  constexpr const char* kNames[] = {"SUM",        "PRODUCT", "MIN", "MAX", "AVG",
                                    "PREMUL_SUM", "BAND",    "BOR", "BXOR"};
  const std::string what =
      Join(in_place ? "in-place " : "", scatters ? "reduce_scatter" : "all_reduce", " of ", count,
           " ", NameOf(dtype), " values with ", kNames[reduction - TENON_SUM]);
  const uint64_t first = scatters ? peer.rank * count : 0, size = SizeOf(dtype);
  std::vector<double> mine(scatters ? peer.world * count : count);
  for (uint64_t i = 0; i < mine.size(); ++i) mine[i] = Value(peer, peer.rank, i, dtype);
  const Bytes input = Encode(mine, dtype);
  const TenonBuffer in = peer.Upload(input);
  const TenonBuffer out =
      in_place ? Offset(in, first * size) : peer.Upload(Bytes(count * size, -1));
  Require(
      peer.Run(Request{scatters ? &TenonCollectives::reduce_scatter : &TenonCollectives::all_reduce,
                       out, in, count, dtype, reduction, 0, peer.rank + 0.5}),
      what);
  const Bytes found = peer.Read(out, count * size);
  const bool rounds = reduction == TENON_AVG || (IsHalf(dtype) && reduction == TENON_PRODUCT);
  const Tolerance tolerance = {dtype, rounds && !peer.session.strict ? 4.0L * peer.world : 0};
  for (uint64_t i = 0; i < count; ++i) {
    const Number value = Load(&found[i * size], dtype);
    const double exact = Reduced(peer, first + i, dtype, reduction);
    if (Matches(value, exact, dtype, tolerance)) continue;
    Expect(false, what, ": element ", i, " is ", Text(value), ", and should be ", exact);
  }
  if (!in_place) ExpectBytes(peer.Read(in, input.size()), input, what + " changed its input");
}

void ReducesEveryWay(Peer& peer) {
  for (TenonDtype dtype = TENON_UINT8; dtype <= TENON_FLOAT64; ++dtype) {
    for (int32_t reduction = TENON_SUM; reduction <= TENON_BXOR; ++reduction) {
      if (!Offers(peer, dtype, reduction)) continue;
      const Under optional(dtype == TENON_INT16 || reduction > TENON_MAX ? "collective.features"
                                                                         : nullptr);
      peer.may_block = (dtype + peer.rank) % 3 != 0;
      CheckReduction(peer, false, reduction % 2, 1091, dtype, reduction);
      CheckReduction(peer, true, dtype % 2, 67, dtype, reduction);
    }
  }
}

void ReducesAnyLength(Peer& peer) {
  for (const uint64_t count : {0, 1, 4097, 20'001, 70'001}) {
    for (const bool in_place : {false, true}) {
      const TenonDtype dtype = in_place ? TENON_FLOAT64 : TENON_BFLOAT16;
      CheckReduction(peer, false, in_place, count * peer.world - (count > 1), dtype, TENON_SUM);
      CheckReduction(peer, true, in_place, count, dtype, TENON_SUM);
    }
  }
  CheckReduction(peer, false, peer.world == 2, 140'001 * peer.world + 1, TENON_INT64, TENON_MAX);
}

void KeepsNan(Peer& peer) {
  Need(peer.session.strict, "checked with --strict");
  for (TenonDtype dtype = TENON_FLOAT16; dtype <= TENON_FLOAT64; ++dtype) {
    for (const int32_t reduction : {TENON_MIN, TENON_MAX}) {
      std::vector<double> values(39, peer.rank == 1 ? -INFINITY : INFINITY);
      for (size_t i = peer.rank; i < values.size(); i += 4) values[i] = NAN;
      const TenonBuffer buffer = peer.Upload(Encode(values, dtype));
      Require(
          peer.Run(Request{&TenonCollectives::all_reduce, buffer, buffer, 39, dtype, reduction}),
          "all_reduce");
      values = Decode(peer.Read(buffer, 39 * SizeOf(dtype)), dtype);
      const double extreme = reduction == TENON_MIN ? -INFINITY : INFINITY;
      for (size_t i = 0; i < values.size(); ++i) {
        Expect(i % 4 == 3 ? values[i] == extreme : std::isnan(values[i]), NameOf(dtype),
               " element ", i, " is ", values[i]);
      }
    }
  }
}

void GivesTheSameBits(Peer& peer) {
  for (const uint64_t count : {100, 120'000}) {
    std::vector<double> values(count);
    for (uint64_t i = 0; i < count; ++i) values[i] = std::tan(i * 3.0 + peer.rank);
    Bytes results[2];
    for (const int round : {0, 1}) {
      peer.may_block = (round + peer.rank) % 2;
      const TenonBuffer buffer = peer.Upload(Encode(values, TENON_FLOAT32));
      Require(
          peer.Run(Request{&TenonCollectives::all_reduce, buffer, buffer, count, TENON_FLOAT32}),
          "all_reduce");
      results[round] = peer.Read(buffer, count * 4);
      ExpectBytes(results[round], peer.Share(results[round])[0], "a sum, against rank 0's");
    }
    if (peer.session.strict) ExpectBytes(results[1], results[0], "a sum, against the same before");
  }
}

}  // namespace

Checks ReductionChecks() {
  Checks checks;
  AddGroupChecks(checks, "collective.reduces_every_way", ReducesEveryWay, {1, 2, 3, 4});
  AddGroupChecks(checks, "collective.reduces_any_length", ReducesAnyLength, {1, 2, 3});
  AddGroupChecks(checks, "collective.gives_the_same_bits", GivesTheSameBits, {2, 3});
  AddGroupChecks(checks, "collective.keeps_nan", KeepsNan, {3});
  return checks;
}

}  // namespace tenon::conformance
