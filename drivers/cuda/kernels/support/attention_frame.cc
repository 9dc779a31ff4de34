#include "drivers/cuda/kernels/support/attention_frame.h"

#include <cmath>
#include <string>

#include "drivers/cuda/compiler/compiler.h"

namespace tenon::cuda {
namespace {

// clang-format off
TENON_ALSO_FOR_THE_GPU(kArgumentsSource,
  struct Strided { char* data; long batch, head, row, column; };
  // A number for each row of the bias, whose sizes these are. One of size 1 is broadcast.
  struct Levels { float* data; long room, heads, rows; };

  struct TableArguments {
    Frame frame;
    long* offsets;  // Lists of `pitch`. The lengths follow.
    long pitch, of_keys[8], batch_strides[8], row_strides[8];
  };
  struct BiasArguments {
    Frame frame;
    Strided mask;
    long fold, folded_heads, is_float32, is_float16;
    Levels levels;
    char* bias;
  };
  struct KeptArguments {
    Frame frame;
    Strided given;
    const unsigned long *seed, *offset;
    long heads, queries, keys, threshold, one;
    void* kept;
  };
  struct StatsArguments {
    Frame frame;
    Strided logsumexp, out;
    long width, backward;
    Levels levels;
    float* stats;
  };
)
// clang-format on

constexpr char kShared[] = R"(
// In place of minus infinity, and of the finite numbers that stand for it. cuDNN subtracts a row's
// greatest score in a fused multiply-add, whose rounding error overflows for a huge one, and it
// makes no promise for a row of infinities. Both 16-bit formats hold this number.
#define FLOOR -61440.0f
// A row of the mask whose greatest number is this far from 0 is moved there, by its level.
#define FAR 16384.0f
// Past this level, a float32 logsumexp has lost the scores, and its row gets no gradient.
#define TOO_FAR 1048576.0f
#define HIDDEN as_float(0xff800000u)

union Word { unsigned bits; float value; };
struct alignas(16) Eight { unsigned short at[8]; };
struct Seen { long begin, end; };

TENON_FUNCTION float as_float(unsigned bits) { Word word; word.bits = bits; return word.value; }
TENON_FUNCTION unsigned as_bits(float value) { Word word; word.value = value; return word.bits; }

TENON_FUNCTION Span span_of(const Frame& frame, long n) {
  if (n >= frame.count) return Span{0, 0, 0, 0};
  return frame.spans[frame.packed ? n : 0];
}
TENON_FUNCTION long batch_of(const Frame& frame, long n) {
  return frame.packed ? 0 : frame.first_batch + n;
}
TENON_FUNCTION Seen seen_by(const Frame& frame, Span span, long row) {
  if (row >= span.queries) return Seen{0, 0};
  const long diagonal = row + (frame.lower_right ? span.keys - span.queries : 0);
  const long begin = diagonal + frame.low, end = diagonal + frame.high + 1;
  return Seen{begin > 0 ? begin : 0, end < span.keys ? end : span.keys};
}
TENON_FUNCTION long place(const Strided& of, long batch, long head, long row) {
  return batch * of.batch + head * of.head + row * of.row;
}
)";

// A thread for each sequence, and one for the end of the last.
constexpr char kTableKernel[] = R"(
TENON_KERNEL void tenon_main(const TableArguments a) {
  const long n = TENON_THREAD, count = a.frame.count;
  if (n > a.frame.room) return;
  const Span first = span_of(a.frame, 0), own = span_of(a.frame, n);
  const Span last = span_of(a.frame, count - 1);
  const long query = (n < count ? own.query : last.query + last.queries) - first.query;
  const long key = (n < count ? own.key : last.key + last.keys) - first.key;
  _Pragma("unroll") for (int i = 0; i < 8; ++i) {
    a.offsets[i * a.pitch + n] =
        a.frame.packed ? (a.of_keys[i] ? key : query) * a.row_strides[i] : n * a.batch_strides[i];
  }
  ((int*)(a.offsets + 8 * a.pitch))[n] = own.queries;
  ((int*)(a.offsets + 9 * a.pitch))[n] = own.keys;
}
)";

// A group for each row. Only a level changes a number, so the conversions need not round.
constexpr char kBiasKernel[] = R"(
TENON_FUNCTION float load(const BiasArguments& a, long at) {
  if (a.mask.data == nullptr) return 0;
  if (a.is_float32) return ((const float*)a.mask.data)[at];
  const unsigned code = ((const unsigned short*)a.mask.data)[at];
  if (!a.is_float16) return as_float(code << 16);
  const unsigned moved = (code & 0x8000) << 16 | (code & 0x7fff) << 13;
  return (code & 0x7c00) == 0x7c00 ? as_float(moved | 0x7f800000) : as_float(moved) * 0x1p112f;
}
TENON_FUNCTION void store(const BiasArguments& a, long at, float value) {
  if (a.is_float32) {
    ((float*)a.bias)[at] = value;
  } else {
    const unsigned bits = as_bits(a.is_float16 ? value * 0x1p-112f : value);
    ((unsigned short*)a.bias)[at] =
        value != value ? 0x7fff : a.is_float16 ? (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff)
                                               : bits >> 16;
  }
}
TENON_KERNEL void tenon_main(const BiasArguments a) {
  TENON_SHARED float tops[TENON_GROUP_SIZE];
  const unsigned line = TENON_GROUP, rows = a.levels.rows, heads = a.levels.heads;
  const unsigned row = line % rows, head = line / rows % heads, n = line / rows / heads;
  const Seen seen = seen_by(a.frame, span_of(a.frame, n), row);
  const unsigned batch = batch_of(a.frame, n), fold = a.fold;
  const long start =
      place(a.mask, batch / fold, batch % fold * a.folded_heads + a.frame.first_head + head, row);
  float top = HIDDEN;
  for (long key = seen.begin + TENON_ITEM; key < seen.end; key += TENON_GROUP_SIZE) {
    const float value = load(a, start + key * a.mask.column);
    top = fmax(top, value == value ? value : 0.0f);
  }
  tops[TENON_ITEM] = top;
  TENON_BARRIER();
  for (int half = TENON_GROUP_SIZE / 2; half > 0; half /= 2) {
    if (TENON_ITEM < half) tops[TENON_ITEM] = fmax(tops[TENON_ITEM], tops[TENON_ITEM + half]);
    TENON_BARRIER();
  }
  const float level = fabs(tops[0]) < FAR ? 0.0f : tops[0];
  if (TENON_ITEM == 0) a.levels.data[line] = level;
  for (long key = TENON_ITEM; key < a.frame.columns; key += TENON_GROUP_SIZE) {
    const bool counts = level != HIDDEN && key >= seen.begin && key < seen.end;
    const float value = counts ? load(a, start + key * a.mask.column) - level : FLOOR;
    store(a, line * a.frame.columns + key, value < FLOOR ? FLOOR : value);
  }
}
)";

// A thread for each eight weights. Those that no query sees are written too, since cuDNN multiplies
// whole tiles.
constexpr char kKeptKernel[] = R"(
struct Words { unsigned a, b, c, d; };
TENON_FUNCTION Words philox(unsigned long seed, unsigned long counter) {
  Words w = {(unsigned)counter, (unsigned)(counter >> 32), 0, 0};
  unsigned low = seed, high = seed >> 32;
  _Pragma("unroll") for (int pass = 0; pass < 10; ++pass) {
    const unsigned long even = w.a * 0xd2511f53ul, odd = w.c * 0xcd9e8d57ul;
    w = Words{(unsigned)(odd >> 32) ^ w.b ^ low, (unsigned)odd,
              (unsigned)(even >> 32) ^ w.d ^ high, (unsigned)even};
    low += 0x9e3779b9u, high += 0xbb67ae85u;
  }
  return w;
}
TENON_KERNEL void tenon_main(const KeptArguments a) {
  const unsigned thread = TENON_THREAD, eighths = a.frame.columns / 8, line = thread / eighths;
  const unsigned rows = a.frame.rows, heads = a.frame.heads, n = line / rows / heads;
  if (n >= a.frame.room) return;
  const Span span = span_of(a.frame, n);
  const long first = thread % eighths * 8, head = a.frame.first_head + line / rows % heads;
  const long batch = batch_of(a.frame, n), query = span.query + line % rows;
  const Seen seen = seen_by(a.frame, span, line % rows);
  unsigned kept = 0;  // A bit for each weight.
  if (first < seen.end && first + 8 > seen.begin) {
    if (a.given.data != nullptr) {
      const char* given = a.given.data + place(a.given, batch, head, query);
      for (int i = 0; i < 8 && first + i < seen.end; ++i) {
        kept |= (given[(span.key + first + i) * a.given.column] != 0) << i;
      }
    } else {
      const unsigned long position =
          *a.offset + ((batch * a.heads + head) * a.queries + query) * a.keys + span.key + first;
      const int skipped = position % 4;
      for (int i = 0; 4 * i < skipped + 8; ++i) {
        const Words w = philox(*a.seed, (position + 4 * i) / 4);
        kept |= ((w.a < a.threshold) | (w.b < a.threshold) << 1 | (w.c < a.threshold) << 2 |
                 (w.d < a.threshold) << 3) << 4 * i;
      }
      kept >>= skipped;
    }
  }
  Eight eight;
  _Pragma("unroll") for (int i = 0; i < 8; ++i) eight.at[i] = kept >> i & 1 ? a.one : 0;
  ((Eight*)a.kept)[thread] = eight;
}
)";

// A thread for each row. Backward, statistics of -FLOOR give a row no weights.
constexpr char kStatsKernel[] = R"(
TENON_KERNEL void tenon_main(const StatsArguments a) {
  const unsigned line = TENON_THREAD, rows = a.frame.rows, heads = a.frame.heads;
  const unsigned row = line % rows, head = line / rows % heads, n = line / rows / heads;
  if (n >= a.frame.room) return;
  const Span span = span_of(a.frame, n);
  const Seen seen = seen_by(a.frame, span, row);
  float level = seen.begin < seen.end ? 0.0f : HIDDEN;
  if (level == 0 && a.levels.data != nullptr) {
    const unsigned room = a.levels.room, own_heads = a.levels.heads, own_rows = a.levels.rows;
    level = a.levels.data[(n % room * own_heads + head % own_heads) * own_rows + row % own_rows];
  }
  const long batch = batch_of(a.frame, n), true_head = a.frame.first_head + head;
  float* logsumexp =
      (float*)a.logsumexp.data + place(a.logsumexp, batch, true_head, span.query + row);
  if (a.backward) {
    a.stats[line] = fabs(level) > TOO_FAR ? -FLOOR : *logsumexp - level;
  } else if (level != HIDDEN) {
    *logsumexp = a.stats[line] + level;
  } else if (row < span.queries) {
    *logsumexp = 0;
    Eight* out = (Eight*)(a.out.data + 2 * place(a.out, batch, true_head, span.query + row));
    for (long i = 0; i < a.width / 8; ++i) out[i] = Eight{};
  }
}
)";

template <const char* kernel, typename Arguments>
void Run(Call& call, int64_t threads, const Arguments& arguments) {
  static const std::string source = drivers::Join(kFrameSource, kArgumentsSource, kShared, kernel);
  Launch(OwnProgram(call.device(), source), call.stream(), threads, &arguments);
}

Strided StridedOf(const Tensor& tensor) {
  Dims strides = tensor.strides;
  strides.resize(4);
  return {tensor.data, strides[0], strides[1], strides[2], strides[3]};
}

Levels LevelsOf(const Tensor& bias, char* data) {
  if (!bias) return {};
  return {reinterpret_cast<float*>(data), bias.shape[0], bias.shape[1], bias.shape[2]};
}

}  // namespace

char* FrameWork::Room(Use use, int64_t bytes) {
  if (rooms_[use].count() < bytes) rooms_[use] = call_.Scratch(TENON_UINT8, {bytes});
  return rooms_[use].data;
}

void FrameWork::Prepare(const Frame& frame,
                        const std::array<int64_t, DnnGraph::kOffsets>& batch_strides,
                        DnnGraph& graph) {
  const auto allocate = [&](Use use, Tensor& tensor) {
    tensor.data = Room(use, tensor.count() * ElementSize(tensor.dtype));
  };
  if (graph[DnnGraph::kQueryLengths]) {
    constexpr int kLists = DnnGraph::kKeyLengths + 1 - DnnGraph::kOffsets;
    static_assert(kLists == 10);
    TableArguments table{.frame = frame, .pitch = DivideUp(frame.room + 1, 2) * 2};
    table.offsets = reinterpret_cast<long*>(Room(kTable, kLists * table.pitch * sizeof(long)));
    for (int i = 0; i < kLists; ++i) {
      graph[DnnGraph::kOffsets + i].data = reinterpret_cast<char*>(table.offsets + i * table.pitch);
    }
    for (int role = 0; role < DnnGraph::kOffsets && graph[role]; ++role) {
      table.of_keys[role] = DnnGraph::IsOfKeys(role);
      table.batch_strides[role] = batch_strides[role];
      table.row_strides[role] = graph[role].strides[2];
    }
    Run<kTableKernel>(call_, frame.room + 1, table);
  }
  if (Tensor& bias = graph[DnnGraph::kBias]) {
    allocate(kBias, bias);
    const int64_t lines = bias.count() / frame.columns;
    Run<kBiasKernel>(
        call_, lines * GroupSize(call_.device()),
        BiasArguments{frame, StridedOf(inputs_.mask), inputs_.fold, inputs_.out.shape[1],
                      bias.dtype == TENON_FLOAT32, bias.dtype == TENON_FLOAT16,
                      LevelsOf(bias, Room(kLevels, lines * sizeof(float))), bias.data});
  }
  if (Tensor& kept = graph[DnnGraph::kKept]) {
    allocate(kKept, kept);
    const TenonDropout& dropout = *inputs_.dropout;
    const auto word = [](const Tensor& of) { return reinterpret_cast<unsigned long*>(of.data); };
    Run<kKeptKernel>(
        call_, kept.count() / 8,
        KeptArguments{frame, StridedOf(dropout.kept), word(dropout.seed), word(dropout.offset),
                      inputs_.out.shape[1], inputs_.out.shape[2], inputs_.keys,
                      static_cast<long>(std::ceil(dropout.keep * 0x1p32)),
                      kept.dtype == TENON_FLOAT16 ? 0x3c00 : 0x3f80, kept.data});
  }
  allocate(kStats, graph[DnnGraph::kStats]);
  if (graph.kind == DnnGraph::kAttentionBackward) MoveStats(frame, graph);
}

void FrameWork::Finish(const Frame& frame, const DnnGraph& graph) {
  if (graph.kind == DnnGraph::kAttention) MoveStats(frame, graph);
}

void FrameWork::MoveStats(const Frame& frame, const DnnGraph& graph) {
  const Tensor& stats = graph[DnnGraph::kStats];
  Run<kStatsKernel>(call_, stats.count(),
                    StatsArguments{frame, StridedOf(inputs_.logsumexp), StridedOf(inputs_.out),
                                   inputs_.out.shape[3], graph.kind == DnnGraph::kAttentionBackward,
                                   LevelsOf(graph[DnnGraph::kBias], rooms_[kLevels].data),
                                   reinterpret_cast<float*>(stats.data)});
}

}  // namespace tenon::cuda
