#include "drivers/host/collectives/collective.h"

#include <span>

#include "drivers/common/dtypes.h"
#include "drivers/host/collectives/reduce.h"

namespace tenon::host {
namespace {

using drivers::ElementSize;

template <typename Arguments>
Collective::Call CallOf(Collective::Kind kind, const Arguments& given) {
  const bool reduces = kind == Collective::kAllReduce || kind == Collective::kReduceScatter;
  if (reduces ? !CanReduce(given.dtype, given.reduction) : ElementSize(given.dtype) == 0) {
    throw Error(TENON_INVALID, given.call->collective, " cannot take dtype ", given.dtype,
                " with reduction ", given.reduction);
  }
  return {.name = CallName::Of(*given.call),
          .kind = kind,
          .dtype = given.dtype,
          .reduction = reduces ? given.reduction : 0,
          .in_dtype = given.dtype,
          .premultiplier = given.premultiplier};
}

char* AddressOf(const TenonBuffer* buffer, uint64_t count) {
  return count != 0 ? static_cast<char*>(buffer->address) : nullptr;
}

}  // namespace

Collective Collective::Of(Kind kind, const TenonCollective& given, int32_t world) {
  Call call = CallOf(kind, given);
  call.count = given.count;
  Entry entry = {AddressOf(given.out, given.count),
                 AddressOf(given.in, kind == kBroadcast ? 0 : given.count), given.count,
                 given.count * world};
  if (kind == kBroadcast) {
    if (given.root < 0 || given.root >= world) {
      throw Error(TENON_INVALID, given.call->collective, " has root ", given.root,
                  ", which is no rank of a group of ", world);
    }
    call.root = given.root;
  } else if (kind == kAllReduce) {
    const uint64_t line = kCacheLine / ElementSize(given.dtype);
    entry.stride = (given.count / world / line + 1) * line;
    entry.total = given.count;
  }
  return {call, {entry}};
}

Collective Collective::Of(Kind kind, const TenonBatch& batch, int32_t world) {
  Collective result = {CallOf(kind, batch)};
  Call& call = result.call;
  call.in_dtype = batch.in_dtype;
  const bool widens =
      kind == kReduceScatter && batch.dtype == TENON_FLOAT32 && drivers::IsHalf(batch.in_dtype);
  if (batch.count < 1 || (batch.in_dtype != batch.dtype && !widens)) {
    throw Error(TENON_INVALID, batch.call->collective, " cannot take a batch of ", batch.count,
                " entries from dtype ", batch.in_dtype, " to dtype ", batch.dtype);
  }
  for (const TenonBatchEntry* entry : std::span(batch.entries, batch.count)) {
    const uint64_t whole = entry->count * world;
    if (kind == kAllGather ? entry->in_count != entry->count : entry->in_count > whole) {
      throw Error(TENON_INVALID, batch.call->collective, " cannot take an input of ",
                  entry->in_count, " elements with a count of ", entry->count);
    }
    const uint64_t total = kind == kAllGather ? whole : entry->in_count;
    result.entries.push_back({AddressOf(entry->out, entry->count),
                              AddressOf(entry->in, entry->in_count), entry->count, total,
                              call.count});
    call.count += entry->count;
    for (const uint64_t word : {entry->count, total}) {
      call.digest = (call.digest ^ (call.digest >> 29) ^ word) * 0x9e3779b97f4a7c15 + 1;
    }
  }
  return result;
}

}  // namespace tenon::host
