// Kernels over a model's whole list of parameters, many tensors to a launch.
#include "drivers/cuda/kernels/kernels.h"
#include "drivers/cuda/kernels/support/grid.cuh"
#include "drivers/cuda/kernels/support/layout.cuh"

namespace tenon::cuda {
namespace {

enum Role { kGrad, kParam, kFirst, kSecond, kMaxSecond, kRoles };

// One parameter's tensors, as flat runs of elements in the same order.
struct Member {
  TENON_INLINE Strip operator[](Role role) const {
    return {data[role], 1, data[role] != nullptr ? dtype : 0, size};
  }

  char* data[kRoles];
  char* step;
  int64_t count;
  int64_t end_chunk;  // The launch's chunks up to this member's last.
  int16_t dtype, size, step_dtype;
};

// kBlock threads take a chunk, and each of them this many packs.
constexpr int kPacksPerThread = 8;
template <typename T>
constexpr int64_t kChunk = int64_t{kBlock} * kPacksPerThread * kLanes<T>;

template <typename T, typename Update>
struct OverMembers {
  // As many as fit in a kernel's parameters.
  static constexpr int kMost = 48;

  TENON_INLINE void operator()(int64_t thread) const {
    const int64_t chunk = thread / kBlock;
    int which = 0;
    while (chunk >= members[which].end_chunk) ++which;
    const Member& member = members[which];
    const int64_t begin = (chunk - (which > 0 ? members[which - 1].end_chunk : 0)) * kChunk<T>;
    const int64_t end = Smaller(begin + kChunk<T>, member.count);
    const int64_t first = begin + thread % kBlock * kLanes<T>;
    if (first < end) update(member, first, end, kBlock * kLanes<T>);
  }

  Update update;
  Member members[kMost];
};

// Updates the members that are computed in T.
template <typename T, typename Update>
void UpdateMembers(Call& call, const std::vector<Member>& members, const Update& update) {
  OverMembers<T, Update> launch{update};
  int count = 0;
  int64_t chunks = 0;
  for (const Member& member : members) {
    if (Widened(member.dtype) != kDtypeOf<T> || member.count == 0) continue;
    launch.members[count] = member;
    launch.members[count].end_chunk = chunks += DivideUp(member.count, kChunk<T>);
    if (++count < launch.kMost) continue;
    ForEach(call, chunks * kBlock, launch);
    chunks = count = 0;
  }
  ForEach(call, chunks * kBlock, launch);
}

// Any order of dimensions will do if all share it. Tensors with gaps are updated in a copy.
Member MemberOf(Call& call, const std::array<Tensor, kRoles>& tensors, const Tensor& step = {}) {
  const Tensor& grad = tensors[kGrad];
  Dims order(grad.rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return grad.strides[a] > grad.strides[b]; });
  const Dims dense = DenseStrides(grad.shape, order);
  Member member{.step = step.data,
                .count = grad.count(),
                .dtype = static_cast<int16_t>(grad.dtype),
                .size = static_cast<int16_t>(ElementSize(grad.dtype)),
                .step_dtype = static_cast<int16_t>(step.dtype)};
  for (int role = 0; role < kRoles; ++role) {
    const Tensor& tensor = tensors[role];
    member.data[role] =
        tensor.HasStrides(dense) ? tensor.data : call.DenseUpdate(tensor, grad.dtype, order).data;
  }
  return member;
}

template <typename T>
struct Step {
  TENON_INLINE void operator()(const Member& member, int64_t first, int64_t end, int jump) const {
    if (found_inf && found_inf.Get<float>() != 0) return;
    const double rate = rate_tensor ? rate_tensor.Get<double>() : rate_constant;
    const T scale = grad_scale ? grad_scale.Get<float>() : 1;
    const T shrink = algorithm == TENON_ADAMW ? 1 - rate * weight_decay : 1;
    const T decay = algorithm == TENON_ADAMW ? 0 : weight_decay;
    T pace = rate, spread = 1;
    if (algorithm != TENON_SGD) {
      const double steps = LoadRare<double>(member.step, member.step_dtype);
      pace = rate / (1 - std::pow(beta1, steps));
      spread = 1 / std::sqrt(1 - std::pow(beta2, steps));
    }
    for (; first < end; first += jump) {
      Pack<T> change = member[kGrad].Read<T>(first, end),
              param = member[kParam].Read<T>(first, end);
      if (grad_scale) {
        TENON_LANES(i, T) change[i] /= scale;
        member[kGrad].Write(first, end, change);
      }
      TENON_LANES(i, T) {
        if (maximize) change[i] = -change[i];
        if (decay != 0) change[i] += decay * param[i];
      }
      if (algorithm != TENON_SGD) {
        Adapt(member, first, end, spread, change);
      } else if (member[kFirst]) {
        Accelerate(member[kFirst], first, end, change);
      }
      TENON_LANES(i, T) param[i] = param[i] * shrink - pace * change[i];
      member[kParam].Write(first, end, param);
    }
  }

  TENON_INLINE void Adapt(const Member& member, int64_t first, int64_t end, T spread,
                          Pack<T>& change) const {
    Pack<T> mean = member[kFirst].Read<T>(first, end), square = member[kSecond].Read<T>(first, end);
    TENON_LANES(i, T) {
      mean[i] = T(beta1) * mean[i] + T(1 - beta1) * change[i];
      square[i] = T(beta2) * square[i] + T(1 - beta2) * change[i] * change[i];
    }
    member[kFirst].Write(first, end, mean);
    member[kSecond].Write(first, end, square);
    if (member[kMaxSecond]) {
      const Pack<T> largest = member[kMaxSecond].Read<T>(first, end);
      TENON_LANES(i, T) square[i] = Larger(square[i], largest[i]);
      member[kMaxSecond].Write(first, end, square);
    }
    TENON_LANES(i, T) change[i] = mean[i] / (std::sqrt(square[i]) * spread + epsilon);
  }

  TENON_INLINE void Accelerate(const Strip& buffer, int64_t first, int64_t end,
                               Pack<T>& change) const {
    Pack<T> speed = change;
    if (!first_step) {
      speed = buffer.Read<T>(first, end);
      TENON_LANES(i, T) speed[i] = momentum * speed[i] + undamped * change[i];
    }
    buffer.Write(first, end, speed);
    TENON_LANES(i, T) change[i] = nesterov ? change[i] + momentum * speed[i] : speed[i];
  }

  int algorithm;
  Strip rate_tensor, grad_scale, found_inf;
  double rate_constant, beta1, beta2, weight_decay;
  T epsilon, momentum, undamped;
  bool maximize, nesterov, first_step;
};

template <typename T>
void StepIn(Call& call, const std::vector<Member>& members, const TenonOptimizerStep& args) {
  const TenonOperand& rate = *args.learning_rate;
  UpdateMembers<T>(
      call, members,
      Step<T>{args.algorithm, Strip::Of(rate.tensor), Strip::Of(args.grad_scale),
              Strip::Of(args.found_inf), rate.constant != nullptr ? rate.constant->real : 0,
              args.beta1, args.beta2, args.weight_decay, T(args.epsilon), T(args.momentum),
              T(1 - args.dampening), args.maximize != 0, args.nesterov != 0, args.first_step != 0});
}

template <typename T>
struct Rescale {
  TENON_INLINE void operator()(const Member& member, int64_t first, int64_t end, int jump) const {
    const T scale = inverse_scale.Get<float>();
    bool finite = true;
    for (; first < end; first += jump) {
      Pack<T> grad = member[kGrad].Read<T>(first, end);
      TENON_LANES(i, T) {
        finite = finite && (first + i >= end || std::isfinite(grad[i]));
        grad[i] *= scale;
      }
      member[kGrad].Write(first, end, grad);
    }
    if (!finite) found_inf.Put(0, 1.0F);
  }

  Strip inverse_scale, found_inf;
};

bool AllFloating(const TenonTensor* const* list, int count) {
  return std::all_of(list, list + count, [](const auto* one) { return IsFloating(one->dtype); });
}

}  // namespace

bool OptimizerStep(Call& call, const TenonOptimizerStep& args) {
  if (!AllFloating(args.params, args.count) || args.algorithm < TENON_SGD ||
      args.algorithm > TENON_ADAMW) {
    return false;
  }
  std::vector<Member> members;
  members.reserve(args.count);
  for (int i = 0; i < args.count; ++i) {
    const auto of = [i](const TenonTensor* const* list) {
      return Tensor(list != nullptr ? list[i] : nullptr);
    };
    members.push_back(MemberOf(
        call,
        {of(args.grads), of(args.params), of(args.first), of(args.second), of(args.max_second)},
        of(args.steps)));
  }
  StepIn<float>(call, members, args);
  StepIn<double>(call, members, args);
  return true;
}

bool Unscale(Call& call, const TenonUnscale& args) {
  if (!AllFloating(args.grads, args.count)) return false;
  std::vector<Member> members;
  members.reserve(args.count);
  for (int i = 0; i < args.count; ++i) members.push_back(MemberOf(call, {args.grads[i]}));
  const Strip scale = Strip::Of(args.inverse_scale), found = Strip::Of(args.found_inf);
  UpdateMembers<float>(call, members, Rescale<float>{scale, found});
  UpdateMembers<double>(call, members, Rescale<double>{scale, found});
  return true;
}

}  // namespace tenon::cuda
