#include "drivers/cuda/runtime/fault.h"

namespace tenon::cuda {

// Threads that race here differ only in `found`, and any one of theirs will do.
std::string FaultSource() {
  return std::string(kFaultTypes) + R"(
TENON_FUNCTION void post(Reporter reporter, Fault::Kind kind, long found, long limit) {
  volatile Fault* const fault = reporter.fault;
  if (fault->ticket != 0) return;
  fault->label = reporter.label;
  fault->kind = kind;
  fault->found = found;
  fault->limit = limit;
  __threadfence_system();
  fault->ticket = reporter.ticket;
}
)";
}

Error ErrorOf(const volatile Fault& fault) {
  const char* label = fault.label;
  const int64_t found = fault.found, limit = fault.limit;
  if (fault.kind == Fault::kIndex) {
    return Error(TENON_BAD_INDEX, label, ": index ", found,
                 " is out of bounds for a dimension of size ", limit);
  }
  return Error(TENON_FAILED, label, ": a receive of ", limit, " bytes met a send of ", found,
               " bytes");
}

Reporter Failures::ReporterFor(uint64_t ticket, const char* label) {
  const std::lock_guard lock(mutex_);
  auto kept = labels_.find(label);
  if (kept == labels_.end()) kept = labels_.emplace(label).first;
  return {fault_, ticket, kept->c_str()};
}

void Failures::Report(uint64_t ticket) {
  const std::lock_guard lock(mutex_);
  if (const uint64_t holder = TicketOf(*fault_); holder != 0 && holder <= ticket) {
    log_.Post(holder, ErrorOf(*fault_));
    __atomic_store_n(&fault_->ticket, 0, __ATOMIC_RELEASE);
  }
  log_.Report(ticket);
}

}  // namespace tenon::cuda
