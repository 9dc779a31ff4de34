// Kernels that follow an index tensor, and so can fail on its values.
#include <cstring>
#include <unordered_map>

#include "drivers/sim/kernels/kernels.h"

namespace tenon::sim {
namespace {

int64_t Checked(int64_t index, int64_t size, bool wrap) {
  if (index < (wrap ? -size : 0) || index >= size) {
    throw Error(TENON_BAD_INDEX, "index ", index, " is out of bounds for a dimension of size ",
                size);
  }
  return index < 0 ? index + size : index;
}

// What gather and scatter share.
struct Pairing {
  Pairing(Kernel& kernel, const TenonIndex& args, const View& table, const View& values)
      : index(kernel.In(args.index, values.shape)), starts(table), wrap(args.wrap != 0) {
    Require(
        table.dtype == values.dtype && (index.dtype == TENON_INT32 || index.dtype == TENON_INT64),
        "An indexing kernel's dtypes do not fit.");
    const int rank = std::ssize(table.shape);
    Require(rank == std::ssize(values.shape) && 0 <= args.dim && args.dim < rank,
            "An indexing kernel's ranks do not fit.");
    for (int dim = 0; dim < rank; ++dim) {
      Require(dim == args.dim || values.shape[dim] <= table.shape[dim],
              "The values overrun the table.");
    }
    size = table.shape[args.dim];
    step = table.strides[args.dim] * ElementSize(table.dtype);
    starts.shape = values.shape;
    starts.strides[args.dim] = 0;
  }

  // The table's elements that pair with `length` values from `begin`.
  std::vector<std::byte*> Places(int64_t begin, int64_t length) const {
    const std::vector<int64_t> indices = index.Read<int64_t>(begin, length);
    std::vector<std::byte*> places;
    starts.Walk(begin, length, [&](std::byte* first, int64_t stride, int64_t run) {
      for (int64_t i = 0; i < run; ++i) {
        places.push_back(first + i * stride + Checked(indices[places.size()], size, wrap) * step);
      }
    });
    return places;
  }

  View index, starts;
  bool wrap;
  int64_t size, step;
};

template <typename T>
void ScatterAdd(const Pairing& pairing, const View& values) {
  const std::vector<std::byte*> places = pairing.Places(0, values.count());
  const std::vector<T> terms = values.Read<T>();
  const auto element = [&](std::byte* place) { return View::Dense(place, values.dtype, 1); };
  std::unordered_map<std::byte*, T> sums;  // So that each element is rounded once.
  for (size_t i = 0; i < places.size(); ++i) {
    const auto [sum, fresh] = sums.try_emplace(places[i]);
    sum->second = Add(fresh ? element(places[i]).template Read<T>()[0] : sum->second, terms[i]);
  }
  for (const auto& [place, sum] : sums) element(place).Write(std::vector{sum});
}

// Calls visit(row, class, weight) for each target that is not ignored.
void ForEachTarget(const View& target, const View& weight, int64_t ignored, int64_t classes,
                   const std::function<void(int64_t, int64_t, double)>& visit) {
  const std::vector<int64_t> targets = target.Read<int64_t>();
  const std::vector<double> weights = weight.Read();
  for (int64_t row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] == ignored) continue;
    const int64_t chosen = Checked(targets[row], classes, false);
    visit(row, chosen, weight ? weights[chosen] : 1);
  }
}

}  // namespace

TenonStatus Gather(TenonContext* context, const TenonLaunch* launch, const TenonIndex* args) {
  Kernel kernel(context, launch);
  const View values = kernel.Out(args->values);
  const Pairing pairing(kernel, *args, kernel.In(args->table), values);
  return kernel.Run([=] {
    const int64_t size = ElementSize(values.dtype);
    InPieces(values.count(), [&](int64_t begin, int64_t length) {
      const std::vector<std::byte*> places = pairing.Places(begin, length);
      std::vector<std::byte> bytes(length * size);
      for (int64_t i = 0; i < length; ++i) std::memcpy(&bytes[i * size], places[i], size);
      values.WriteBytes(bytes, begin);
    });
  });
}

TenonStatus Scatter(TenonContext* context, const TenonLaunch* launch, const TenonIndex* args) {
  Kernel kernel(context, launch);
  const View values = kernel.In(args->values);
  const Pairing pairing(kernel, *args, kernel.Out(args->table), values);
  return kernel.Run([=, accumulate = args->accumulate != 0] {
    if (accumulate) {
      return WithComputeType(values.dtype, [&]<typename T>(T) { ScatterAdd<T>(pairing, values); });
    }
    const int64_t size = ElementSize(values.dtype);
    InPieces(values.count(), [&](int64_t begin, int64_t length) {
      const std::vector<std::byte*> places = pairing.Places(begin, length);
      const std::vector<std::byte> bytes = values.ReadBytes(begin, length);
      for (int64_t i = 0; i < length; ++i) std::memcpy(places[i], &bytes[i * size], size);
    });
  });
}

TenonStatus Loss(TenonContext* context, const TenonLaunch* launch, const TenonLoss* args) {
  Kernel kernel(context, launch);
  const View in = kernel.In(args->in);
  Require(in.shape.size() == 2, "A loss takes a matrix.");
  const int64_t rows = in.shape[0], classes = in.shape[1];
  const View out = kernel.Out(args->out, {rows}), row_weight = kernel.Out(args->row_weight, {rows});
  const View target = kernel.In(args->target, {rows}), weight = kernel.In(args->weight, {classes});
  return kernel.Run([=, ignored = args->ignore_index] {
    std::vector<double> losses(rows), weights(rows);
    ForEachTarget(target, weight, ignored, classes, [&](int64_t row, int64_t chosen, double scale) {
      losses[row] = -scale * in.Read<double>(row * classes + chosen, 1)[0];
      weights[row] = scale;
    });
    out.Write(losses);
    row_weight.Write(weights);
  });
}

TenonStatus LossBackward(TenonContext* context, const TenonLaunch* launch, const TenonLoss* args) {
  Kernel kernel(context, launch);
  const View grad_in = kernel.Out(args->grad_in);
  Require(grad_in.shape.size() == 2, "A loss takes a matrix.");
  const int64_t rows = grad_in.shape[0], classes = grad_in.shape[1];
  const View grad_out = kernel.In(args->grad_out, {rows});
  const View target = kernel.In(args->target, {rows}), weight = kernel.In(args->weight, {classes});
  return kernel.Run([=, ignored = args->ignore_index] {
    InPieces(grad_in.count(), [&](int64_t begin, int64_t length) {
      grad_in.Write(std::vector<float>(length), begin);
    });
    const std::vector<double> grads = grad_out.Read();
    ForEachTarget(target, weight, ignored, classes, [&](int64_t row, int64_t chosen, double scale) {
      grad_in.Write(std::vector{-scale * grads[row]}, row * classes + chosen);
    });
  });
}

}  // namespace tenon::sim
