// The frame of one run of cuDNN's attention, and the small kernels that fill and read its tensors.
//
// A plan is for fixed sizes and costs a compilation, so the sizes of a frame are rounded up. The
// queries, keys and values stay where they are, and a table gives their true lengths and places.
// Only the tensors of the scores and the statistics are made in the frame's sizes.
#ifndef TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ATTENTION_FRAME_H_
#define TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ATTENTION_FRAME_H_

#include <array>
#include <iterator>

#include "drivers/cuda/kernels/support/call.h"
#include "drivers/cuda/kernels/support/cudnn.h"

namespace tenon::cuda {

// clang-format off
TENON_ALSO_FOR_THE_GPU(kFrameSource,
  struct Span { int query, queries, key, keys; };
  struct Frame {
    long room, heads, rows, columns;  // Its sizes. `count` of its `room` sequences are in use.
    long count, first_batch, first_head;
    long low, high, lower_right;  // As TenonWindow's, but `causal` is in `high`.
    long packed;                  // If not, each sequence is a batch entry, and has spans[0].
    Span spans[128];
  };
)
// clang-format on
constexpr int64_t kMostSpans = std::size(Frame{}.spans);

// A call's tensors that cuDNN is not given as they are.
struct FrameInputs {
  Tensor out, logsumexp, mask;
  const TenonDropout* dropout;
  int64_t keys;
  int64_t fold;  // This many batch entries are one of the mask's, whose heads they share out.
};

// Its memory serves all the frames of one call in turn.
class FrameWork {
 public:
  FrameWork(Call& call, const FrameInputs& inputs) : call_(call), inputs_(inputs) {}

  // Gives addresses to the tensors of `graph` from kOffsets on, and fills those that cuDNN reads.
  // `batch_strides` are the true ones of the tensors before kOffsets.
  void Prepare(const Frame& frame, const std::array<int64_t, DnnGraph::kOffsets>& batch_strides,
               DnnGraph& graph);
  // After the run, if it is forward: writes the logsumexp,
  // and the result of each query that sees nothing.
  void Finish(const Frame& frame, const DnnGraph& graph);

 private:
  enum Use { kTable, kStats, kKept, kBias, kLevels, kUses };

  char* Room(Use use, int64_t bytes);
  void MoveStats(const Frame& frame, const DnnGraph& graph);

  Call& call_;
  FrameInputs inputs_;
  std::array<Tensor, kUses> rooms_;
};

}  // namespace tenon::cuda

#endif  // TENON_DRIVERS_CUDA_KERNELS_SUPPORT_ATTENTION_FRAME_H_
