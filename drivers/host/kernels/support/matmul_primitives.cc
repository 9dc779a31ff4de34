#include "drivers/host/kernels/support/matmul_primitives.h"

#include <bit>
#include <string_view>
#include <unordered_map>

#include "oneapi/dnnl/dnnl.hpp"

namespace tenon::host {

class MatmulPrimitives::Primitive {
 public:
  explicit Primitive(const dnnl::matmul::primitive_desc& description)
      : engine(description.get_engine()),
        matmul(description),
        a(description.src_desc()),
        b(description.weights_desc()),
        out(description.dst_desc()),
        scratch(description.scratchpad_desc()) {}

  dnnl::engine engine;
  dnnl::matmul matmul;
  dnnl::memory::desc a, b, out, scratch;
};

namespace {

using DataType = dnnl::memory::data_type;
using Format = dnnl::memory::format_tag;

constexpr size_t kCapacity = 256;

// Never destroyed, because other threads may still multiply while the process exits.
const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::memory::desc Describe(const Matrices& m) {
  const DataType type = m.dtype == TENON_FLOAT32   ? DataType::f32
                        : m.dtype == TENON_FLOAT16 ? DataType::f16
                                                   : DataType::bf16;
  return {{m.batch, m.rows, m.columns}, type, m.Contiguous() ? Format::abc : Format::acb};
}

// Empty unless oneDNN has fast code for it.
dnnl::matmul::primitive_desc Choose(const Gemm& gemm) {
  dnnl::primitive_attr attributes;
  // With oneDNN's own scratch memory, two threads could not share a primitive.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  if (gemm.alpha != 1) attributes.set_scales_mask(DNNL_ARG_SRC, 0);
  if (gemm.beta != 0) {
    dnnl::post_ops sum;
    sum.append_sum(gemm.beta);
    attributes.set_post_ops(sum);
  }
  dnnl::matmul::primitive_desc description(Engine(), Describe(gemm.a), Describe(gemm.b),
                                           Describe(gemm.out), attributes,
                                           /*allow_empty=*/true);
  if (!description || std::string_view(description.impl_info_str()).starts_with("ref")) return {};
  return description;
}

}  // namespace

// oneDNN makes its own cache at first use, behind a guard that ThreadSanitizer cannot see.
MatmulPrimitives::MatmulPrimitives() { static_cast<void>(dnnl::get_primitive_cache_capacity()); }

std::shared_ptr<const MatmulPrimitives::Primitive> MatmulPrimitives::Find(const Gemm& gemm,
                                                                          int32_t threads) {
  const auto& [out, a, b, alpha, beta] = gemm;
  const Key key = {out.batch,      a.batch,        b.batch,    out.rows,
                   out.columns,    a.columns,      a.dtype,    out.dtype,
                   a.Contiguous(), b.Contiguous(), alpha != 1, std::bit_cast<int32_t>(beta),
                   threads};
  const std::lock_guard lock(mutex_);
  if (const auto found = index_.find(key); found != index_.end()) {
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }
  const dnnl::matmul::primitive_desc description = Choose(gemm);
  entries_.emplace_front(key, description ? std::make_shared<Primitive>(description) : nullptr);
  index_.emplace(key, entries_.begin());
  if (entries_.size() > kCapacity) {
    index_.erase(entries_.back().first);
    entries_.pop_back();
  }
  return entries_.front().second;
}

uint64_t MatmulPrimitives::ScratchBytes(const Primitive& primitive) {
  return primitive.scratch.get_size();
}

void MatmulPrimitives::Run(const Primitive& primitive, const Gemm& gemm, void* scratch) {
  const dnnl::engine& engine = primitive.engine;
  std::unordered_map<int, dnnl::memory> arguments = {
      {DNNL_ARG_SRC, {primitive.a, engine, gemm.a.data}},
      {DNNL_ARG_WEIGHTS, {primitive.b, engine, gemm.b.data}},
      {DNNL_ARG_DST, {primitive.out, engine, gemm.out.data}},
      {DNNL_ARG_SCRATCHPAD, {primitive.scratch, engine, scratch}}};
  float alpha = gemm.alpha;
  if (alpha != 1) {
    arguments[DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC] =
        dnnl::memory({{1}, DataType::f32, Format::a}, engine, &alpha);
  }
  dnnl::stream stream(engine);
  primitive.matmul.execute(stream, arguments);
  stream.wait();
}

}  // namespace tenon::host
