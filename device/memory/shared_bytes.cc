#include "device/memory/shared_bytes.h"

#include <memory>
#include <mutex>

namespace tenon {
namespace {

using Share = std::shared_ptr<c10::DataPtr>;

void DropShare(void* share) { delete static_cast<Share*>(share); }

c10::DataPtr PointerFor(const Share& share) {
  return {share->get(), new Share(share), DropShare, share->device()};
}

}  // namespace

c10::Storage ShareBytes(const c10::Storage& storage) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  c10::DataPtr& data = storage.mutable_data_ptr();
  if (data.get_deleter() != DropShare) {
    // Not a move, which would show other threads a null address for a moment.
    const Share first = std::make_shared<c10::DataPtr>(data.get(), data.release_context(),
                                                       data.get_deleter(), data.device());
    data = PointerFor(first);
  }
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          PointerFor(*static_cast<Share*>(data.get_context())), storage.allocator(),
          storage.resizable()};
}

}  // namespace tenon
