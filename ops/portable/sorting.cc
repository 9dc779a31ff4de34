// Sorting, and what is built on a sorted line: selection, search, sets and histograms.
#include <ATen/WrapDimUtils.h>
#include <ATen/core/IListRef.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cmath>

#include "ops/portable/common.h"

namespace tenon::portable {
namespace {

int64_t LengthOf(const Tensor& self, int64_t dim) { return self.dim() == 0 ? 1 : self.size(dim); }

// Fills `values` and `indices` from the place `first` of each line's sort.
void Pick(Call& call, const Tensor& self, int64_t dim, bool descending, int64_t first,
          const Tensor& values, const Tensor& indices) {
  const View in = LineOf(self), out = LineOf(values);
  const int64_t count = out.shape[dim];
  const View order =
      Sort(call, in, dim, descending, first + count).order.Narrowed(dim, first, count);
  Map(call, TENON_INT64, Bits(out).shape,
      {"put_long(indices, 0, i); put(out, 0, get(in, i * stride));"},
      {Ref("out", Bits(out)), Ref("indices", Parts(LineOf(indices))), Index("i", Parts(order)),
       Ref("in", Starts(Bits(in), dim)), Long("stride", in.strides[dim])});
}

std::optional<Two> Picked(const Tensor& self, int64_t dim, bool descending, int64_t first,
                          int64_t count) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  if (!Is(self, kOrdered) || first < 0 || count < 0 || first + count > LengthOf(self, dim) ||
      (self.dim() == 0 && count == 0)) {
    return {};
  }
  at::DimVector shape(self.sizes());
  if (self.dim() > 0) shape[dim] = count;
  const Two results(self.new_empty(shape), NewTensor(self, shape, at::kLong));
  return Made(results, [&](Call& call) {
    Pick(call, self, dim, descending, first, std::get<0>(results), std::get<1>(results));
  });
}

std::optional<Two> SortLines(const Tensor& self, std::optional<bool> /*stable*/, int64_t dim,
                             bool descending) {
  dim = at::maybe_wrap_dim(dim, self.dim());
  if (!Is(self, kReals)) return {};
  const Tensor values = at::empty_like(self), indices = at::empty_like(values, at::kLong);
  return Made(Two(values, indices),
              [&](Call& call) { Pick(call, self, dim, descending, 0, values, indices); });
}

std::optional<Two> TopK(const Tensor& self, int64_t k, int64_t dim, bool largest, bool /*sorted*/) {
  return Picked(self, dim, largest, 0, k);
}

// For the out= overloads of operators that pick one element of each line.
bool Deliver(const std::optional<Two>& picked, int64_t dim, bool keepdim, const Tensor& values,
             const Tensor& indices) {
  if (!picked) return false;
  auto [found, places] = *picked;
  if (!keepdim) found = found.squeeze(dim), places = places.squeeze(dim);
  const auto fits = [](const Tensor& out, const Tensor& result) {
    return out.dtype() == result.dtype() && (out.numel() == 0 || out.sizes() == result.sizes());
  };
  if (!fits(values, found) || !fits(indices, places)) return false;
  values.resize_(found.sizes()).copy_(found);
  indices.resize_(places.sizes()).copy_(places);
  return true;
}

bool KthValue(const Tensor& self, int64_t k, int64_t dim, bool keepdim, const Tensor& values,
              const Tensor& indices) {
  return Apart(values, self) &&
         Deliver(Picked(self, dim, false, k - 1, 1), dim, keepdim, values, indices);
}

// NaNs sort last. Unless they are ignored, the first of them is the median.
std::optional<Two> Medians(const Tensor& self, int64_t dim, bool ignores_nan) {
  if (!Is(self, kOrdered) || self.numel() == 0) return {};
  const int64_t length = LengthOf(self, dim);
  const auto [sorted, order] = self.sort(/*stable=*/std::optional(true), dim);
  const Tensor numbers = self.eq(self).sum(dim, /*keepdim=*/true);
  const Tensor middle = numbers.sub(1).clamp_min(0).floor_divide(2);
  const Tensor place = ignores_nan ? middle : middle.where(numbers.eq(length), numbers);
  return Two(sorted.gather(dim, place), order.gather(dim, place));
}

template <bool ignores_nan>
bool MedianAlong(const Tensor& self, int64_t dim, bool keepdim, const Tensor& values,
                 const Tensor& indices) {
  return Deliver(Medians(self, dim, ignores_nan), dim, keepdim, values, indices);
}

template <bool ignores_nan>
Maybe Median(const Tensor& self) {
  const auto both = Medians(self.reshape(-1), 0, ignores_nan);
  return both ? std::optional(std::get<0>(*both).reshape({}).clone()) : std::nullopt;
}

// ---- Search

Maybe SearchSorted(const Tensor& sorted, const Tensor& self, bool out_int32, bool right,
                   const std::optional<std::string>& side, const Tensor& sorter) {
  const int64_t rank = sorted.dim();
  if (!Is(sorted, kOrdered) || !Is(self, kOrdered) || rank == 0 ||
      (side && side != "right" && (side != "left" || right)) ||
      (rank > 1 && (self.dim() != rank ||
                    self.sizes().slice(0, rank - 1) != sorted.sizes().slice(0, rank - 1))) ||
      !IsAbsentOr(sorter, sorted.sizes(), at::kLong) ||
      (out_int32 && sorted.size(-1) >= INT32_MAX)) {
    return {};
  }
  const ScalarType common = at::native::result_type({sorted, self});
  const Tensor lines = (sorter.defined() ? sorted.gather(-1, sorter) : sorted).to(common),
               values = self.to(common);
  const Tensor out = NewTensor(self, self.sizes(), out_int32 ? at::kInt : at::kLong);
  return Made(out, [&](Call& call) {
    const View starts = Starts(ViewOf(lines), rank - 1);
    Map(call, Wide(lines), DimsOf(out.sizes()),
        {"put_long(out, 0, rank_in(line, stride, length, x, right));", "search.cl"},
        {Ref("out", out), In("x", values), Ref("line", rank == 1 ? starts.As({}, {}) : starts),
         Long("stride", lines.stride(-1)), Long("length", lines.size(-1)),
         Long("right", right || side == "right")},
        16);
  });
}

// A number as a tensor of the dtype that it and `other` have in common.
Tensor Beside(const Tensor& other, const Scalar& number) {
  const ScalarType dtype = at::native::result_type(at::native::update_result_type_state(
      number, at::native::update_result_type_state(other, {})));
  return Fits(number, dtype) ? other.new_full({}, number, other.options().dtype(dtype)) : Tensor();
}

Maybe SearchForNumber(const Tensor& sorted, const Scalar& self, bool out_int32, bool right,
                      const std::optional<std::string>& side, const Tensor& sorter) {
  return SearchSorted(sorted, Beside(sorted, self), out_int32, right, side, sorter);
}

Maybe Bucketize(const Tensor& self, const Tensor& boundaries, bool out_int32, bool right) {
  return boundaries.dim() == 1 ? SearchSorted(boundaries, self, out_int32, right, {}, {})
                               : std::nullopt;
}

Maybe IsAmong(const Tensor& elements, const Tensor& tests, bool /*assume_unique*/, bool invert) {
  if (!Is(elements, kOrdered) || !Is(tests, kOrdered)) return {};
  const ScalarType common = at::native::result_type({elements, tests});
  const Tensor line = tests.to(common).reshape(-1), values = elements.to(common);
  const Tensor sorted = line.numel() > 1 ? std::get<0>(line.sort()) : line;
  const Tensor out = NewTensor(elements, elements.sizes(), at::kBool);
  return Made(out, [&](Call& call) {
    Map(call, Wide(values), DimsOf(out.sizes()),
        {"const i64 i = rank_in(line, 1, length, x, 0); put_long(out, 0, (i < length && get(line, "
         "i) == x) != invert);",
         "search.cl"},
        {Ref("out", out), In("x", values), Ref("line", ViewOf(sorted).As({}, {})),
         Long("length", sorted.numel()), Long("invert", invert)},
        4);
  });
}

Maybe IsNumber(const Tensor& elements, const Scalar& test, bool /*assume_unique*/, bool invert) {
  if (!Is(elements, kOrdered) || test.isBoolean() || test.isComplex()) return {};
  return (invert ? elements.ne(test) : elements.eq(test)).contiguous();
}

Maybe IsNumberAmong(const Scalar& element, const Tensor& tests, bool assume_unique, bool invert) {
  return element.isBoolean() ? std::nullopt
                             : IsAmong(Beside(tests, element), tests, assume_unique, invert);
}

// ---- Sets and histograms. Their sizes depend on the data, so the host waits, as on CUDA.

// The first of each run of equal elements, each element's run, and the runs' lengths.
Three Runs(const Tensor& line, bool with_inverse, bool with_counts) {
  const int64_t length = line.numel();
  const Tensor starts = line.new_ones({length}, line.options().dtype(at::kBool));
  starts.slice(0, 1).copy_(line.slice(0, 1).ne(line.slice(0, 0, -1)));
  const Tensor firsts = starts.nonzero().view(-1), none = firsts.new_empty({0});
  return {line.index_select(0, firsts), with_inverse ? starts.cumsum(0).sub_(1) : none,
          with_counts ? firsts.diff(1, 0, {}, firsts.new_full({1}, length)) : none.clone()};
}

std::optional<Three> Unique(const Tensor& self, bool /*sorted*/, bool with_inverse,
                            bool with_counts) {
  if (!Is(self, kReals) || self.numel() == 0) return {};
  const auto [sorted, order] = self.reshape(-1).sort();
  auto [values, runs, counts] = Runs(sorted, with_inverse, with_counts);
  if (with_inverse) runs = at::empty_like(runs).scatter_(0, order, runs).view(self.sizes());
  return Three(values, runs, counts);
}

std::optional<Two> UniqueWithoutCounts(const Tensor& self, bool sorted, bool with_inverse) {
  const auto all = Unique(self, sorted, with_inverse, false);
  return all ? std::optional(Two(std::get<0>(*all), std::get<1>(*all))) : std::nullopt;
}

std::optional<Three> UniqueConsecutive(const Tensor& self, bool with_inverse, bool with_counts,
                                       std::optional<int64_t> dim) {
  if (!Is(self, kReals) || self.numel() == 0 || (dim && (self.dim() != 1 || *dim != 0))) return {};
  auto [values, runs, counts] = Runs(self.reshape(-1), with_inverse, with_counts);
  return Three(values, with_inverse ? runs.view(self.sizes()) : runs, counts);
}

// out[b] is how many of the line's bins are b. No item walks a whole bin, however full it is.
void CountBins(Call& call, const View& bins, const Tensor& out) {
  const int64_t length = bins.shape[0];
  const Dims shape = DimsOf(out.sizes());
  Map(call, TENON_INT64, shape,
      Formula("rank_in(line, 1, length, bin, 1) - rank_in(line, 1, length, bin, 0)", "search.cl"),
      {Ref("out", out), Ref("line", Sort(call, bins, 0, false, length).keys.As({}, {})),
       Position("bin", shape), Long("length", length)},
      32);
}

Maybe BinCount(const Tensor& self, const Tensor& weights, int64_t least_bins) {
  if (!Is(self, kIntegers) || self.dim() != 1 || least_bins < 0 ||
      (weights.defined() && (!Is(weights, kReals) || weights.sizes() != self.sizes()))) {
    return {};
  }
  if (self.numel() == 0) return self.new_zeros({least_bins}, self.options().dtype(at::kLong));
  const int64_t top = self.max().item<int64_t>();
  if (self.min().item<int64_t>() < 0 || top == INT64_MAX) return {};
  const int64_t bins = std::max(top + 1, least_bins);
  if (weights.defined()) {
    const Tensor terms = weights.to(weights.dtype() == at::kFloat ? at::kFloat : at::kDouble);
    return terms.new_zeros({bins}).index_add_(0, self.to(at::kLong), terms);
  }
  const Tensor out = NewTensor(self, {bins}, at::kLong);
  return Made(out, [&](Call& call) { CountBins(call, ViewOf(self), out); });
}

// CUDA takes integers too, and mixtures of experts count their tokens so.
Maybe Histogram(const Tensor& self, int64_t bins, const Scalar& from, const Scalar& to) {
  if (!Is(self, kOrdered) || bins <= 0 || from.isComplex() || to.isComplex()) return {};
  double low = from.toDouble(), high = to.toDouble();
  if (low == high && self.numel() > 0)
    low = self.min().item<double>(), high = self.max().item<double>();
  if (low == high) low -= 1, high += 1;
  if (!(low < high) || !std::isfinite(high - low)) return {};
  const Tensor line = self.reshape(-1), out = self.new_empty({bins});
  const bool whole = !self.is_floating_point();
  // The kernel's own arithmetic must tell the bounds apart, and not overflow.
  const float width = static_cast<float>(high) - static_cast<float>(low);
  if (!whole && self.dtype() != at::kDouble && !std::isnormal(width * static_cast<float>(bins)))
    return {};
  if (whole && (low != std::trunc(low) || high != std::trunc(high) ||
                (std::abs(low) + std::abs(high)) * bins > 0x1p52))
    return {};
  return Made(out, [&](Call& call) {
    const View places = call.Scratch({line.numel()}, TENON_INT64);
    Map(call, Wide(self), places.shape,
        {"put_long(out, 0, x >= low && x <= high ? least((i64)((x - low) * (T)bins / (high - "
         "low)), bins - 1) : -1);"},
        {Ref("out", places), In("x", line), Number("low", low), Number("high", high),
         Long("bins", bins)});
    CountBins(call, places, out);
  });
}

const PortableTable kSorting("Sorting and searching",
                             {
                                 {"sort.stable", Typed(SortLines)},
                                 {"topk", Typed(TopK)},
                                 {"kthvalue.values", Typed(KthValue)},
                                 {"median", Typed(Median<false>)},
                                 {"nanmedian", Typed(Median<true>)},
                                 {"median.dim_values", Typed(MedianAlong<false>)},
                                 {"nanmedian.dim_values", Typed(MedianAlong<true>)},
                                 {"searchsorted.Tensor", Typed(SearchSorted)},
                                 {"searchsorted.Scalar", Typed(SearchForNumber)},
                                 {"bucketize.Tensor", Typed(Bucketize)},
                                 {"isin.Tensor_Tensor", Typed(IsAmong)},
                                 {"isin.Tensor_Scalar", Typed(IsNumber)},
                                 {"isin.Scalar_Tensor", Typed(IsNumberAmong)},
                                 {"_unique", Typed(UniqueWithoutCounts)},
                                 {"_unique2", Typed(Unique)},
                                 {"unique_consecutive", Typed(UniqueConsecutive)},
                                 {"bincount", Typed(BinCount)},
                                 {"histc", Typed(Histogram)},
                             });

}  // namespace
}  // namespace tenon::portable
