// A struct of the ABI whose functions the driver calls back, and the object that answers them.
#ifndef TENON_OPS_NAMED_LENT_H_
#define TENON_OPS_NAMED_LENT_H_

#include <tenon/driver.h>

#include <exception>

#include "device/driver/errors.h"

namespace tenon {

// No exception may cross into the driver, so the first is kept until the driver's function returns.
template <typename Struct, typename Owner>
class Lent : public Struct {
 public:
  Lent(const Struct& fields, Owner* owner) : Struct(fields), owner_(owner) {}

  template <typename Body>
  static TenonStatus Answer(const Struct* lent, Body body) noexcept {
    const auto& self = *static_cast<const Lent*>(lent);
    if (self.failure_) return TENON_FAILED;
    try {
      body(*self.owner_);
      return TENON_OK;
    } catch (...) {
      self.failure_ = std::current_exception();
      return TENON_FAILED;
    }
  }

  // Whatever the driver made of the failure: a late one is raised only once, and must not be lost.
  void ThrowIfFailed() const {
    if (!failure_) return;
    TakeFailure();
    std::rethrow_exception(failure_);
  }

 private:
  Owner* owner_;
  mutable std::exception_ptr failure_;
};

}  // namespace tenon

#endif  // TENON_OPS_NAMED_LENT_H_
