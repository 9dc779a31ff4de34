#include "distributed/transport/gloo/algorithms.h"

#include <utility>

namespace tenon {
namespace {

// Up to so many bytes from all peers together, it is quicker for each rank to reduce everything.
constexpr size_t kMostToReduceWhole = 128 << 10;

size_t MostPieces(const Regions& regions) {
  return std::ranges::max(regions, {}, &Region::bytes).pieces();
}

}  // namespace

Regions Algorithms::Split(const Region& whole, size_t item_size) const {
  const auto start = [&](int rank) { return whole.bytes / item_size * rank / world_ * item_size; };
  Regions shards(world_);
  for (int rank = 0; rank < world_; ++rank) {
    shards[rank] = {whole.place + start(rank), start(rank + 1) - start(rank)};
  }
  return shards;
}

void Algorithms::AddMoves(Pipeline& pipeline, size_t piece, const Regions& outs,
                          const Regions& ins) const {
  for (int distance = 1; distance < world_; ++distance) {
    const int to = To(distance), from = From(distance);
    pipeline.Add({piece, true, to, {ins[to].Piece(piece)}, from, outs[from].Piece(piece)});
  }
}

void Algorithms::AllToAll(const Intent& intent, const Regions& outs, const Regions& ins) {
  Greeting greeting(wire_, greetings_, intent, ins, outs);
  Pipeline pipeline(wire_, pieces_, greeting);
  const size_t pieces = std::max(MostPieces(outs), MostPieces(ins));
  for (size_t piece = 0; piece < pieces; ++piece) {
    AddMoves(pipeline, piece, outs, ins);
    outs[rank_].Piece(piece).CopyFrom(ins[rank_].Piece(piece));
  }
  pipeline.Finish();
}

// Each piece is collected before the one ahead of it is spread, so that the wire is never idle.
void Algorithms::CollectAndSpread(Pipeline& pipeline, const Greeting& greeting, const Regions& outs,
                                  size_t pieces, Collect collect) const {
  Held results[2];
  size_t collected[2];
  for (size_t next = 0; next <= pieces; ++next) {
    if (next < pieces) {
      collect(next, results[next % 2]);
      collected[next % 2] = pipeline.Then([] {});
    }
    if (next == 0) continue;
    const size_t piece = next - 1;
    pipeline.FinishThrough(collected[piece % 2]);
    const Held result = std::exchange(results[piece % 2], {});
    for (int distance = 1; distance < world_; ++distance) {
      const int to = To(distance), from = From(distance);
      pipeline.Add({piece, false, to, greeting.header(to).wants_result ? result : Held(), from,
                    outs[from].Piece(piece)});
    }
  }
  pipeline.Finish();
}

// The root scatters a large tensor and the ranks pass it on, so that none sends more than two
// copies.
void Algorithms::Broadcast(Intent intent, const Region& data, int root) {
  const bool whole = world_ <= 2 || data.bytes <= Greeting::Capacity(world_);
  const Regions shards = whole ? Regions(world_, data) : Split(data, 1), nothing(world_);
  const Regions& ins = rank_ == root ? shards : nothing;
  Regions outs(world_);
  if (rank_ != root) outs[root] = shards[rank_];
  if (whole) return AllToAll(intent, outs, ins);

  intent.whole_bytes = data.bytes;
  intent.wants_result = rank_ != root;
  Greeting greeting(wire_, greetings_, intent, ins, outs);
  Pipeline pipeline(wire_, pieces_, greeting);
  CollectAndSpread(pipeline, greeting, rank_ == root ? nothing : shards, MostPieces(shards),
                   [&](size_t piece, Held& result) {
                     AddMoves(pipeline, piece, outs, ins);
                     result = {shards[rank_].Piece(piece)};
                   });
}

char* Algorithms::Total(const Fold& fold) {
  if (total_widening_ < fold.widening) {
    total_ = Buffer(new char[fold.widening * kPieceBytes]);
    total_widening_ = fold.widening;
  }
  return total_.get();
}

// Rounds the total into `out`, which may be empty. Returns the result on the host.
Held Algorithms::Conclude(const Fold& fold, const Region& out, size_t bytes) {
  Held result = {out};
  if (!out.on_host() || out.bytes != bytes) {
    result.buffer = pieces_.Take();
    result.region = Region::OnHost(result.buffer.get(), bytes);
  }
  fold.finish(result.region.data(), Total(fold), bytes, world_);
  out.CopyFrom(result.region);
  return result;
}

void Algorithms::AddReduction(Pipeline& pipeline, const Greeting& greeting, const Fold& fold,
                              size_t piece, const Region& out, const Regions& ins,
                              const Regions& expected, Held* result) {
  const Region own = ins[rank_].Piece(piece);
  const auto take = [this, &greeting, &fold, own](int rank, const char* values) {
    (rank == rank_ ? fold.start : fold.add)(Total(fold), values, own.bytes,
                                            greeting.header(rank).factor);
  };
  pipeline.Then([=, this, &pipeline] { take(rank_, pipeline.Read(own).region.data()); });
  for (int distance = 1; distance < world_; ++distance) {
    const int to = To(distance), from = From(distance);
    pipeline.Add({piece,
                  true,
                  to,
                  {ins[to].Piece(piece)},
                  from,
                  expected[from].Piece(piece),
                  std::bind_front(take, from)});
  }
  pipeline.Then([=, this, &fold] {
    Held concluded = Conclude(fold, out.Piece(piece), own.bytes);
    if (result != nullptr) *result = std::move(concluded);
  });
}

void Algorithms::ReduceScatter(const Intent& intent, const Fold& fold, const Region& out,
                               const Regions& ins) {
  ReduceScatter(intent, fold, out, ins, Regions(world_, ins[rank_]));
}

void Algorithms::ReduceScatter(const Intent& intent, const Fold& fold, const Region& out,
                               const Regions& ins, const Regions& expected) {
  Greeting greeting(wire_, greetings_, intent, ins, expected);
  Pipeline pipeline(wire_, pieces_, greeting);
  for (size_t piece = 0, pieces = MostPieces(ins); piece < pieces; ++piece) {
    AddReduction(pipeline, greeting, fold, piece, out, ins, expected, nullptr);
  }
  pipeline.Finish();
}

void Algorithms::ReduceWhole(const Intent& intent, const Fold& fold, const Region& out,
                             const Region& in) {
  const Buffer copy = in.on_host() ? nullptr : pieces_.Take();
  const Regions everyone(world_, copy ? Region::OnHost(copy.get(), in.bytes) : in);
  everyone[rank_].CopyFrom(in);
  Greeting greeting(wire_, greetings_, intent, everyone, everyone);
  greeting.Finish();
  if (out.bytes == 0) return;
  for (int rank = 0; rank < world_; ++rank) {
    const char* values = rank == rank_ ? everyone[rank].data() : greeting.data(rank);
    (rank == 0 ? fold.start : fold.add)(Total(fold), values, in.bytes,
                                        greeting.header(rank).factor);
  }
  Conclude(fold, out, in.bytes);
}

void Algorithms::AllReduce(Intent intent, const Fold& fold, const Region& out, const Region& in) {
  intent.whole_bytes = in.bytes;
  intent.wants_result = out.bytes != 0;
  if (in.bytes <= Greeting::Capacity(world_) && in.bytes * (world_ - 1) <= kMostToReduceWhole) {
    return ReduceWhole(intent, fold, out, in);
  }
  const Regions ins = Split(in, fold.item_size), outs = Split(out, fold.item_size);
  const Regions expected(world_, ins[rank_]);
  Greeting greeting(wire_, greetings_, intent, ins, expected);
  Pipeline pipeline(wire_, pieces_, greeting);
  CollectAndSpread(pipeline, greeting, outs, MostPieces(ins), [&](size_t piece, Held& result) {
    AddReduction(pipeline, greeting, fold, piece, outs[rank_], ins, expected, &result);
  });
}

}  // namespace tenon
