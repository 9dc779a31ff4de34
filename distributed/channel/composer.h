// Every collective, for any tensor, in terms of what one transport offers.
//
// This is straight-line code on the current streams. Any line may make the host wait for a peer,
// unless the call is one native step. Its choices rest only on what the ranks have in common, or
// change nothing that a peer sees.
#ifndef TENON_DISTRIBUTED_CHANNEL_COMPOSER_H_
#define TENON_DISTRIBUTED_CHANNEL_COMPOSER_H_

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "distributed/transport/transport.h"

namespace tenon {

// The number of elements in a rank's padded chunk of the tensor's rows.
inline int64_t ChunkLength(const at::Tensor& tensor, int world) {
  const int64_t rows = tensor.size(0);
  return rows == 0 ? 0 : (rows + world - 1) / world * (tensor.numel() / rows);
}

class Composer {
 public:
  // Every rank calls it at the same point, and gets a transport that has none of the user's
  // messages.
  using Apart = std::function<std::shared_ptr<Transport>(Composer&)>;

  // `apart` is for a transport that would confuse a collective's messages with the user's.
  Composer(Transport& transport, const Membership& group, const Call& call, Apart apart = nullptr)
      : transport_(transport), group_(group), call_(call), apart_(std::move(apart)) {}

  Transport& transport() const { return transport_; }

  // Whether the transport takes the step as it is.
  bool IsNative(const Step& step) const;
  void Run(const Step& step);

  // Lists have a tensor for each rank, of any size.
  void AllGather(at::TensorList outs, const at::Tensor& in);
  void ReduceScatter(const at::Tensor& out, at::TensorList ins, Reduction reduction);
  // An undefined tensor, or an empty list, stands for no message.
  void AllToAll(at::TensorList outs, at::TensorList ins);
  // Throws on every rank unless each expects what the others send it. The host waits.
  void CompareParts(at::TensorList outs, at::TensorList ins);
  // `out` is undefined on the ranks that get no result.
  void Reduce(const at::Tensor& out, const at::Tensor& in, Reduction reduction);
  void SumSparse(const at::Tensor& tensor);

  // These are one collective if the transport takes batches, and are in composer_batches.cc.
  // Each output gathers its input.
  void AllGatherBatch(at::TensorList outs, at::TensorList ins);
  // Each input is cut into a chunk of rows for each rank, padded with zeros, and converted to the
  // dtype of `out`, which gets this rank's chunks end to end.
  void ReduceScatterBatch(const at::Tensor& out, at::TensorList ins, Reduction reduction);

  // Each rank's text, cut to `length` bytes. The host waits for it.
  std::vector<std::string> Share(std::string text, size_t length);

 private:
  // The device on which the transport is to get the tensor.
  c10::Device Home(const at::Tensor& tensor) const;
  bool OverlapsBadly(const Step& step) const;
  // For a transport that takes lists.
  void RunLists(at::TensorList outs, at::TensorList ins, Reduction reduction = {});
  // These take flat tensors on the transport's device.
  void RunDense(const Step& step);
  void ComposeReduction(const Step& step);
  void Fold(const Step& step);
  at::Tensor Empty(int64_t count, c10::ScalarType dtype) const;
  std::vector<at::Tensor> Parts(const at::Tensor& flat) const;

  Transport& transport_;
  const Membership& group_;
  const int rank_ = group_.rank, world_ = group_.world;
  const Call& call_;
  const Apart apart_;
};

}  // namespace tenon

#endif  // TENON_DISTRIBUTED_CHANNEL_COMPOSER_H_
