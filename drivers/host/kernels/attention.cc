// Attention by tiles, so that memory grows with the length and not with its square. Each head is
// first gathered as dense float32, which is what makes 16-bit attention quick on a processor with
// no 16-bit instructions.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <initializer_list>
#include <limits>

#include "drivers/host/kernels/kernels.h"
#include "drivers/host/kernels/support/packing.h"
#include "drivers/host/kernels/support/sgemm.h"
#include "drivers/host/kernels/support/tiles.h"
#include "drivers/host/kernels/support/vector_math.h"
#include "drivers/host/kernels/support/workers.h"
#include "drivers/host/runtime/context.h"
#include "drivers/host/runtime/stream.h"

namespace tenon::host {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kKeysPerTile = 512;
// With fewer queries than this, gathering the keys costs more than the tiles save.
constexpr int64_t kFewQueries = 16;

// The heads of a [B,H,rows,columns] tensor, or of a [B,H,columns] one as single rows.
class Heads {
 public:
  explicit Heads(const Tensor& tensor)
      : first_(Matrices::Of(tensor.Selected(0, 0).Selected(0, 0))),
        batch_stride_(tensor ? tensor.strides[0] : 0),
        head_stride_(tensor ? tensor.strides[1] : 0) {}

  Matrices At(int64_t batch, int64_t head) const {
    Matrices one = first_;
    one.data += drivers::ElementSize(one.dtype) * (batch * batch_stride_ + head * head_stride_);
    return one;
  }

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
        queries(call.query->shape[2]),
        keys(call.key->shape[2]),
        key_width(call.key->shape[3]),
        value_width(call.value->shape[3]),
        tile_rows(std::min(queries, TileRows())),
        tile_columns(std::min(keys, kKeysPerTile)) {}

  // A causal tile wastes half of its last square, so short sequences take short tiles.
  int64_t TileRows() const {
    if (tiles != nullptr) return call.causal ? std::clamp<int64_t>(queries / 256 * 24, 24, 96) : 96;
    return std::clamp<int64_t>(queries / 128 * 32, call.causal ? 48 : 128, 192);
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
    if (tiles != nullptr && (from.RowMajor() || from.Transposed().RowMajor())) {
      PackPanel(Row(to), to.row_stride, tiles->lanes, from);
    } else {
      CopyMatrices(core, to, from);
    }
    return to;
  }
  // How many keys the queries before `end` can see.
  int64_t KeysSeen(int64_t end) const { return call.causal ? std::min(keys, end) : keys; }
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
  int64_t heads, key_heads, queries, keys, key_width, value_width, tile_rows, tile_columns;
  int64_t parts = 1;  // Of each head's queries, where there are too few heads for the threads.
  mutable std::atomic<bool> failed = false;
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

  Matrices LoadRows(const Matrices& room, const Heads& from, int64_t batch, int64_t head,
                    int64_t row) const {
    return p_.Gather(room, from.At(batch, head).Block(row, 0, p_.tile_rows, room.columns));
  }

  // Calls visit(i, scores, n) with the n masked scores that row i may see, and zeroes the rest.
  template <typename Visit>
  Matrices Score(const Matrices& query, int64_t batch, int64_t head, int64_t row, int64_t column,
                 const Visit& visit) const {
    const int64_t count = std::min(p_.tile_columns, p_.KeysSeen(row + query.rows) - column);
    const Matrices scores = scores_.Block(0, 0, query.rows, count);
    p_.Multiply(scores, query, ColumnsAt(key_columns_, column, scores), p_.scale(), 0);
    for (int64_t i = 0; i < query.rows; ++i) {
      const int64_t seen = std::clamp<int64_t>(p_.KeysSeen(row + i + 1) - column, 0, count);
      if (p_.call.mask != nullptr && seen > 0) {
        p_.Gather(mask_, p_.mask.At(batch, head).Block(row + i, column, 1, seen));
        Simd().add(Row(scores, i), Row(mask_), seen);
      }
      visit(i, Row(scores, i), seen);
      std::fill(Row(scores, i) + seen, Row(scores, i) + count, 0.0F);
    }
    return scores;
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
    const int64_t batch = task / p_.parts / p_.heads, head = task / p_.parts % p_.heads;
    LoadKeys(batch, head / (p_.heads / p_.key_heads));
    for (int64_t row = task % p_.parts * p_.tile_rows; row < p_.queries;
         row += p_.parts * p_.tile_rows) {
      Attend(batch, head, row);
    }
  }

 private:
  void LoadKeys(int64_t batch, int64_t key_head) {
    const int64_t wanted = batch * p_.key_heads + key_head;
    if (std::exchange(loaded_, wanted) == wanted) return;
    p_.Gather(key_columns_, p_.key.At(batch, key_head).Transposed());
    p_.Gather(value_, p_.value.At(batch, key_head));
  }

  void Attend(int64_t batch, int64_t head, int64_t row) {
    const Matrices query = LoadRows(query_, p_.query, batch, head, row);
    const Matrices out = out_.Block(0, 0, query.rows, p_.value_width);
    float *max = Row(max_), *sum = Row(sum_);
    std::fill_n(max, query.rows, -kInfinity);
    std::fill_n(sum, query.rows, 0.0F);
    for (int64_t column = 0; column < p_.KeysSeen(row + query.rows); column += p_.tile_columns) {
      const auto exponentiate = [&](int64_t i, float* scores, int64_t n) {
        const float before = std::exchange(max[i], std::max(max[i], Simd().max(scores, n)));
        const float added = Simd().exponentiate(scores, n, max[i] == -kInfinity ? 0 : max[i]);
        if (column > 0 && before != max[i]) {
          const float shrink = std::exp(before - max[i]);
          sum[i] *= shrink;
          Simd().scale(Row(out, i), out.columns, shrink);
        }
        sum[i] += added;
      };
      const Matrices weights = Score(query, batch, head, row, column, exponentiate);
      p_.Multiply(out, weights, KeysAt(value_, column, weights), 1, column > 0 ? 1 : 0);
    }
    for (int64_t i = 0; i < query.rows; ++i) {
      const bool sees_nothing = sum[i] == 0;
      Simd().scale(Row(out, i), out.columns, sees_nothing ? 0 : 1 / sum[i]);
      max[i] = sees_nothing ? 0 : max[i] + std::log(sum[i]);
    }
    CopyMatrices(p_.core, p_.out.At(batch, head).Block(row, 0, out.rows, out.columns), out);
    CopyMatrices(p_.core, p_.logsumexp.At(batch, head).Block(0, row, 1, out.rows),
                 max_.Block(0, 0, 1, out.rows));
  }

  Matrices value_, out_, max_, sum_;
  int64_t loaded_ = -1;
};

// A task is one key head with all its query heads, whose gradients for it add up.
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
    const int64_t batch = task / p_.key_heads, key_head = task % p_.key_heads;
    const int64_t group = p_.heads / p_.key_heads;
    p_.Gather(key_columns_, p_.Gather(key_, p_.key.At(batch, key_head)).Transposed());
    // Memory is quicker to read by rows, and the gradient's room is still free.
    p_.Gather(value_columns_, p_.Gather(grad_value_, p_.value.At(batch, key_head)).Transposed());
    std::fill_n(Row(grad_key_), p_.keys * grad_key_.row_stride, 0.0F);
    std::fill_n(Row(grad_value_), p_.keys * grad_value_.row_stride, 0.0F);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (int64_t row = 0; row < p_.queries; row += p_.tile_rows) Differentiate(batch, head, row);
    }
    CopyMatrices(p_.core, all_grad_key_.At(batch, key_head), grad_key_);
    CopyMatrices(p_.core, all_grad_value_.At(batch, key_head), grad_value_);
  }

 private:
  void Differentiate(int64_t batch, int64_t head, int64_t row) {
    const Matrices query = LoadRows(query_, p_.query, batch, head, row);
    const Matrices out = LoadRows(out_, p_.out, batch, head, row);
    const Matrices grad_out = LoadRows(grad_out_, all_grad_out_, batch, head, row);
    const Matrices grad_query = grad_query_.Block(0, 0, query.rows, query.columns);
    p_.Gather(logsumexp_, p_.logsumexp.At(batch, head).Block(0, row, 1, query.rows));
    for (int64_t i = 0; i < query.rows; ++i) {
      Row(mean_grad_)[i] = Simd().dot(Row(out, i), Row(grad_out, i), out.columns);
    }
    for (int64_t column = 0; column < p_.KeysSeen(row + query.rows); column += p_.tile_columns) {
      const auto exponentiate = [&](int64_t i, float* scores, int64_t n) {
        Simd().exponentiate(scores, n, Row(logsumexp_)[i]);
      };
      const Matrices weights = Score(query, batch, head, row, column, exponentiate);
      const Matrices grad = grad_scores_.Block(0, 0, weights.rows, weights.columns);
      p_.Multiply(KeysAt(grad_value_, column, weights), weights.Transposed(), grad_out, 1, 1);
      p_.Multiply(grad, grad_out, ColumnsAt(value_columns_, column, weights), 1, 0);
      for (int64_t i = 0; i < query.rows; ++i) {
        Simd().softmax_backward(Row(grad, i), Row(weights, i), grad.columns, Row(mean_grad_)[i],
                                p_.scale());
      }
      p_.Multiply(grad_query, grad, KeysAt(key_, column, weights), 1, column > 0 ? 1 : 0);
      p_.Multiply(KeysAt(grad_key_, column, weights), grad.Transposed(), query, 1, 1);
    }
    CopyMatrices(p_.core, all_grad_query_.At(batch, head).Block(row, 0, query.rows, query.columns),
                 grad_query);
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
  const int64_t all_heads = call.query->shape[0] * problem.heads;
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
  RunWorkers<Backward>(core, launch, call.query->shape[0] * problem.key_heads, problem);
  return problem.Finish();
}

}  // namespace tenon::host
