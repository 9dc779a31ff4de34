// Attention by tiles, so that memory grows with the length and not with its square. A tile of
// queries meets only the keys that some of them see. Each head is first gathered as dense float32,
// which is what makes 16-bit attention quick on a processor with no 16-bit instructions.
#include "drivers/common/attention.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <vector>

#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/dropout.h"
#include "drivers/host/kernels/support/packing.h"
#include "drivers/host/kernels/support/sgemm.h"
#include "drivers/host/kernels/support/tiles.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/kernels/support/workers.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {
namespace {

using drivers::Range;
using drivers::Sequence;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kKeysPerTile = 512;
// A tile starts at a multiple of this many keys, so that it starts on a cache line.
constexpr int64_t kKeyAlignment = 16;
// With fewer queries than this, gathering the keys costs more than the tiles save.
constexpr int64_t kFewQueries = 16;

// One head of one sequence.
struct Place {
  int64_t batch, head;
  const Sequence* sequence;
};

// The heads of a [B,H,rows,columns] tensor, or of a [B,H,columns] one as single rows.
class Heads {
 public:
  explicit Heads(const Tensor& tensor)
      : first_(Matrices::Of(tensor.Selected(0, 0).Selected(0, 0))),
        batch_stride_(tensor ? tensor.strides[0] : 0),
        head_stride_(tensor ? tensor.strides[1] : 0) {}

  Matrices At(const Place& place) const {
    Matrices one = first_;
    one.data +=
        drivers::ElementSize(one.dtype) * (place.batch * batch_stride_ + place.head * head_stride_);
    return one;
  }
  Matrices Rows(const Place& place, Range rows) const {
    return At(place).Block(rows.begin, 0, rows.size(), first_.columns);
  }
  Matrices Keys(const Place& place) const { return Rows(place, place.sequence->keys); }

 private:
  Matrices first_;
  int64_t batch_stride_, head_stride_;
};

struct Problem {
  Problem(const TenonCore* core, const TenonAttention& call)
      : core(core),
        call(call),
        heads(call.query->shape[1]),
        key_heads(call.key->shape[1]),
        key_width(call.key->shape[3]),
        value_width(call.value->shape[3]) {
    for (const Sequence& each : sequences) {
      queries = std::max(queries, each.queries.size());
      keys = std::max(keys, each.keys.size());
    }
    tile_rows = std::min(queries, TileRows());
    tile_columns = std::min(keys, kKeysPerTile);
  }

  // A causal tile wastes half of its last square, so short sequences take short tiles.
  int64_t TileRows() const {
    const bool cut = call.causal != 0 || call.window != nullptr;
    const int64_t length = call.lower_right != 0 ? keys : queries;
    if (tiles != nullptr) return cut ? std::clamp<int64_t>(length / 256 * 24, 24, 96) : 96;
    return std::clamp<int64_t>(length / 128 * 32, cut ? 48 : 128, 192);
  }
  // There are Places(count) of them, for a tensor with `count` heads.
  int64_t Places(int64_t count) const {
    return call.query->shape[0] * std::ssize(sequences) * count;
  }
  Place PlaceAt(int64_t number, int64_t count) const {
    const int64_t outer = number / count;
    return {outer / std::ssize(sequences), number % count, &sequences[outer % sequences.size()]};
  }
  // out = alpha * a @ b + beta * out
  void Multiply(const Matrices& out, const Matrices& a, const Matrices& b, float alpha,
                float beta) const {
    if (tiles != nullptr) return tiles->MultiplyInPlace({out, a, b, alpha, beta});
    if (!TrySgemm({out, a, b, alpha, beta})) failed = true;
  }
  // Room for a head's keys or values as columns. The tiles need them row-major, and sgemm is as
  // quick with them as they lie.
  Matrices TakeColumns(Workspace& space, int64_t width) const {
    return tiles != nullptr ? space.Take(width, keys) : space.Take(keys, width).Transposed();
  }
  Matrices Gather(const Matrices& room, const Matrices& from) const {
    const Matrices to = room.Block(0, 0, from.rows, from.columns);
    if (from.rows == 0 || from.columns == 0) return to;
    if (tiles != nullptr && (from.RowMajor() || from.Transposed().RowMajor())) {
      PackPanel(Row(to), to.row_stride, tiles->lanes, from);
    } else {
      CopyMatrices(core, to, from);
    }
    return to;
  }
  float scale() const { return static_cast<float>(call.scale); }

  TenonStatus Finish() const {
    if (failed) throw Error(TENON_FAILED, "oneDNN's sgemm failed within attention");
    return TENON_OK;
  }

  const TenonCore* core;
  const TenonAttention& call;
  const Tiles* tiles = NativeTiles();
  const Heads query{call.query}, key{call.key}, value{call.value}, mask{call.mask}, out{call.out},
      logsumexp{call.logsumexp};
  const std::vector<Sequence> sequences =
      drivers::SequencesOf(call, call.query->shape[2], call.key->shape[2]);
  const Dropout dropout{call};
  int64_t heads, key_heads, key_width, value_width, tile_rows, tile_columns;
  int64_t queries = 0, keys = 0;  // The most that a sequence has.
  int64_t parts = 1;  // Of each head's queries, where there are too few heads for the threads.
  mutable std::atomic<bool> failed = false;
};

// Some queries of one head, from `row` of their sequence on.
struct Tile {
  Tile(const Problem& problem, const Place& place, int64_t row) : place(place), row(row) {
    const Range all = place.sequence->queries;
    queries = {all.begin + row, std::min(all.begin + row + problem.tile_rows, all.end)};
    keys = place.sequence->KeysSeen(row, queries.size());
    if (keys.size() > 0) keys.begin -= keys.begin % kKeyAlignment;
  }

  // Which of `count` keys from `column` on its query i sees, counted from `column`.
  Range Seen(int64_t i, int64_t column, int64_t count) const {
    const Range seen = place.sequence->KeysSeen(row + i);
    return {std::clamp<int64_t>(seen.begin - column, 0, count),
            std::clamp<int64_t>(seen.end - column, 0, count)};
  }

  Place place;
  int64_t row;
  Range queries, keys;  // Counted over the call, and within the sequence.
};

// What both directions keep: a head's keys and values, and one tile of queries and scores.
class Scorer {
 protected:
  Scorer(Workspace& space, const Problem& problem)
      : p_(problem),
        key_columns_(p_.TakeColumns(space, p_.key_width)),
        query_(space.Take(p_.tile_rows, p_.key_width)),
        scores_(space.Take(p_.tile_rows, p_.tile_columns)),
        mask_(space.Take(1, p_.tile_columns)) {}

  Matrices LoadRows(const Matrices& room, const Heads& from, const Tile& tile) const {
    return p_.Gather(room, from.Rows(tile.place, tile.queries));
  }
  Matrices LogsumexpOf(const Tile& tile) const {
    return p_.logsumexp.At(tile.place).Block(0, tile.queries.begin, 1, tile.queries.size());
  }

  // Calls visit(i, scores, n) with the n masked scores that row i may see, and zeroes the rest.
  template <typename Visit>
  Matrices Score(const Matrices& query, const Tile& tile, int64_t column,
                 const Visit& visit) const {
    const int64_t count = std::min(p_.tile_columns, tile.keys.end - column);
    const Matrices scores = scores_.Block(0, 0, query.rows, count);
    p_.Multiply(scores, query, ColumnsAt(key_columns_, column, scores), p_.scale(), 0);
    for (int64_t i = 0; i < query.rows; ++i) {
      const Range seen = tile.Seen(i, column, count);
      float* row = Row(scores, i);
      if (p_.call.mask != nullptr && seen.size() > 0) {
        p_.Gather(mask_,
                  p_.mask.At(tile.place).Block(tile.row + i, column + seen.begin, 1, seen.size()));
        Simd().add(row + seen.begin, Row(mask_), seen.size());
      }
      visit(i, row + seen.begin, seen.size());
      std::fill(row, row + seen.begin, 0.0F);
      std::fill(row + seen.end, row + count, 0.0F);
    }
    return scores;
  }

  // For row i of `scores`. It lasts until the next call of this or of Score.
  const uint8_t* Kept(const Tile& tile, int64_t i, int64_t column, const Matrices& scores) const {
    return p_.dropout.Kept(tile.place.batch, tile.place.head, tile.queries.begin + i,
                           tile.place.sequence->keys.begin + column, scores.columns,
                           reinterpret_cast<uint8_t*>(mask_.data));
  }
  void Drop(const Matrices& scores, int64_t i, const uint8_t* kept) const {
    Simd().drop(Row(scores, i), kept, scores.columns, p_.dropout.factor());
  }

  static Matrices Zeroed(const Matrices& room, int64_t rows) {
    std::fill_n(Row(room), rows * room.row_stride, 0.0F);
    return room.Block(0, 0, rows, room.columns);
  }

  static Matrices KeysAt(const Matrices& all, int64_t column, const Matrices& scores) {
    return all.Block(column, 0, scores.columns, all.columns);
  }

  static Matrices ColumnsAt(const Matrices& all, int64_t column, const Matrices& scores) {
    return all.Block(0, column, all.rows, scores.columns);
  }

  const Problem& p_;
  Matrices key_columns_, query_, scores_, mask_;
};

// A task is every `parts`-th tile of one head's queries.
class Forward : Scorer {
 public:
  Forward(Workspace& space, const Problem& problem)
      : Scorer(space, problem),
        value_(space.Take(p_.keys, p_.value_width)),
        out_(space.Take(p_.tile_rows, p_.value_width)),
        max_(space.Take(1, p_.tile_rows)),
        sum_(space.Take(1, p_.tile_rows)) {}

  void Run(int64_t task) {
    const Place place = p_.PlaceAt(task / p_.parts, p_.heads);
    for (int64_t row = task % p_.parts * p_.tile_rows; row < place.sequence->queries.size();
         row += p_.parts * p_.tile_rows) {
      LoadKeys(task / p_.parts / (p_.heads / p_.key_heads));
      Attend(Tile(p_, place, row));
    }
  }

 private:
  void LoadKeys(int64_t wanted) {
    if (std::exchange(loaded_, wanted) == wanted) return;
    const Place place = p_.PlaceAt(wanted, p_.key_heads);
    p_.Gather(key_columns_, p_.key.Keys(place).Transposed());
    p_.Gather(value_, p_.value.Keys(place));
  }

  void Attend(const Tile& tile) {
    const Matrices query = LoadRows(query_, p_.query, tile);
    const Matrices out = out_.Block(0, 0, query.rows, p_.value_width);
    if (tile.keys.size() == 0) Zeroed(out_, query.rows);
    float *max = Row(max_), *sum = Row(sum_);
    std::fill_n(max, query.rows, -kInfinity);
    std::fill_n(sum, query.rows, 0.0F);
    for (int64_t column = tile.keys.begin; column < tile.keys.end; column += p_.tile_columns) {
      const bool first = column == tile.keys.begin;
      const auto exponentiate = [&](int64_t i, float* scores, int64_t n) {
        const float before = std::exchange(max[i], std::max(max[i], Simd().max(scores, n)));
        const float added = Simd().exponentiate(scores, n, max[i] == -kInfinity ? 0 : max[i]);
        if (!first && before != max[i]) {
          const float shrink = std::exp(before - max[i]);
          sum[i] *= shrink;
          Simd().scale(Row(out, i), out.columns, shrink);
        }
        sum[i] += added;
      };
      const Matrices weights = Score(query, tile, column, exponentiate);
      for (int64_t i = 0; p_.dropout && i < query.rows; ++i) {
        Drop(weights, i, Kept(tile, i, column, weights));
      }
      p_.Multiply(out, weights, KeysAt(value_, column, weights), 1, first ? 0 : 1);
    }
    for (int64_t i = 0; i < query.rows; ++i) {
      const bool sees_nothing = sum[i] == 0;
      Simd().scale(Row(out, i), out.columns, sees_nothing ? 0 : 1 / sum[i]);
      max[i] = sees_nothing ? 0 : max[i] + std::log(sum[i]);
    }
    CopyMatrices(p_.core, p_.out.Rows(tile.place, tile.queries), out);
    CopyMatrices(p_.core, LogsumexpOf(tile), max_.Block(0, 0, 1, out.rows));
  }

  Matrices value_, out_, max_, sum_;
  int64_t loaded_ = -1;
};

// A task is one key head of one sequence, with all its query heads, whose gradients for it add up.
class Backward : Scorer {
 public:
  Backward(Workspace& space, const Problem& problem)
      : Scorer(space, problem),
        key_(space.Take(p_.keys, p_.key_width)),
        value_columns_(p_.TakeColumns(space, p_.value_width)),
        grad_key_(space.Take(p_.keys, p_.key_width)),
        grad_value_(space.Take(p_.keys, p_.value_width)),
        grad_query_(space.Take(p_.tile_rows, p_.key_width)),
        grad_scores_(space.Take(p_.tile_rows, p_.tile_columns)),
        out_(space.Take(p_.tile_rows, p_.value_width)),
        grad_out_(space.Take(p_.tile_rows, p_.value_width)),
        logsumexp_(space.Take(1, p_.tile_rows)),
        mean_grad_(space.Take(1, p_.tile_rows)) {}

  void Run(int64_t task) {
    const Place place = p_.PlaceAt(task, p_.key_heads);
    const int64_t group = p_.heads / p_.key_heads, keys = place.sequence->keys.size();
    p_.Gather(key_columns_, p_.Gather(key_, p_.key.Keys(place)).Transposed());
    // Memory is quicker to read by rows, and the gradient's room is still free.
    p_.Gather(value_columns_, p_.Gather(grad_value_, p_.value.Keys(place)).Transposed());
    const Matrices grad_key = Zeroed(grad_key_, keys), grad_value = Zeroed(grad_value_, keys);
    for (int64_t head = task * group; head < (task + 1) * group; ++head) {
      for (int64_t row = 0; row < place.sequence->queries.size(); row += p_.tile_rows) {
        Differentiate(Tile(p_, p_.PlaceAt(head, p_.heads), row));
      }
    }
    if (keys == 0) return;
    CopyMatrices(p_.core, all_grad_key_.Keys(place), grad_key);
    CopyMatrices(p_.core, all_grad_value_.Keys(place), grad_value);
  }

 private:
  void Differentiate(const Tile& tile) {
    const Matrices query = LoadRows(query_, p_.query, tile);
    const Matrices out = LoadRows(out_, p_.out, tile);
    const Matrices grad_out = LoadRows(grad_out_, all_grad_out_, tile);
    const Matrices grad_query = grad_query_.Block(0, 0, query.rows, query.columns);
    if (tile.keys.size() == 0) Zeroed(grad_query_, query.rows);
    p_.Gather(logsumexp_, LogsumexpOf(tile));
    for (int64_t i = 0; i < query.rows; ++i) {
      Row(mean_grad_)[i] = Simd().dot(Row(out, i), Row(grad_out, i), out.columns);
    }
    for (int64_t column = tile.keys.begin; column < tile.keys.end; column += p_.tile_columns) {
      const auto exponentiate = [&](int64_t i, float* scores, int64_t n) {
        Simd().exponentiate(scores, n, Row(logsumexp_)[i]);
      };
      const Matrices weights = Score(query, tile, column, exponentiate);
      const Matrices grad = grad_scores_.Block(0, 0, weights.rows, weights.columns);
      p_.Multiply(grad, grad_out, ColumnsAt(value_columns_, column, weights), 1, 0);
      for (int64_t i = 0; i < query.rows; ++i) {
        const uint8_t* kept = p_.dropout ? Kept(tile, i, column, weights) : nullptr;
        if (kept != nullptr) Drop(grad, i, kept);
        Simd().softmax_backward(Row(grad, i), Row(weights, i), grad.columns, Row(mean_grad_)[i],
                                p_.scale());
        if (kept != nullptr) Drop(weights, i, kept);
      }
      p_.Multiply(KeysAt(grad_value_, column, weights), weights.Transposed(), grad_out, 1, 1);
      p_.Multiply(grad_query, grad, KeysAt(key_, column, weights), 1,
                  column == tile.keys.begin ? 0 : 1);
      p_.Multiply(KeysAt(grad_key_, column, weights), grad.Transposed(), query, 1, 1);
    }
    CopyMatrices(p_.core, all_grad_query_.Rows(tile.place, tile.queries), grad_query);
  }

  const Heads all_grad_out_{p_.call.grad_out}, all_grad_query_{p_.call.grad_query},
      all_grad_key_{p_.call.grad_key}, all_grad_value_{p_.call.grad_value};
  Matrices key_, value_columns_, grad_key_, grad_value_, grad_query_, grad_scores_, out_, grad_out_,
      logsumexp_, mean_grad_;
};

bool Takes(const TenonAttention& call, std::initializer_list<const TenonTensor*> others) {
  const bool few_queries = call.query->shape[2] < kFewQueries && call.query->dtype == TENON_FLOAT32;
  // sgemm does not read its inputs when their factor is 0, and so would drop a NaN.
  return kHasFastSgemm && !few_queries && call.scale != 0 && call.key->shape[2] > 0 &&
         call.key->shape[3] > 0 && std::ranges::all_of(others, IsAbsentOrFloat) &&
         std::ranges::all_of(std::initializer_list{call.query, call.key, call.value, call.mask,
                                                   call.out, call.logsumexp},
                             IsAbsentOrFloat);
}

}  // namespace

TenonStatus Attention(TenonContext* context, const TenonLaunch* launch,
                      const TenonAttention* args) {
  const TenonCore* core = context->core;
  const TenonAttention& call = *args;
  if (!Takes(call, {})) return TENON_DECLINED;
  launch->stream->Drain(core);
  Problem problem(core, call);
  const int64_t all_heads = problem.Places(problem.heads);
  const int64_t tiles = (problem.queries + problem.tile_rows - 1) / problem.tile_rows;
  problem.parts = std::clamp<int64_t>(2 * core->thread_count() / all_heads, 1, tiles);
  RunWorkers<Forward>(core, launch, all_heads * problem.parts, problem);
  return problem.Finish();
}

TenonStatus AttentionBackward(TenonContext* context, const TenonLaunch* launch,
                              const TenonAttention* args) {
  const TenonCore* core = context->core;
  const TenonAttention& call = *args;
  if (!Takes(call, {call.grad_out, call.grad_query, call.grad_key, call.grad_value}) ||
      call.grad_query == nullptr || call.grad_key == nullptr || call.grad_value == nullptr) {
    return TENON_DECLINED;
  }
  launch->stream->Drain(core);
  const Problem problem(core, call);
  RunWorkers<Backward>(core, launch, problem.Places(problem.key_heads), problem);
  return problem.Finish();
}

}  // namespace tenon::host
