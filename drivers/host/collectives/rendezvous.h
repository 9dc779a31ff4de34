// How the ranks of a group come to hold one file of memory. Rank 0 makes an anonymous file and
// passes it over an abstract socket, to peers of its own user only. So nothing ever has a name that
// could outlive the job, and the ranks are on one machine exactly when this works.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_

#include <unistd.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "tenon/driver.h"

namespace tenon::host {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

// Passes on a system call's result, or throws "cannot `action`" with errno's text.
int CheckSystem(int64_t result, const char* action);
uint64_t RandomWord();

// Every rank makes the same calls. What goes wrong on any throws TENON_DECLINED on all.
class Rendezvous {
 public:
  Rendezvous(const TenonCore* core, const TenonGroup& group) : core_(core), group_(group) {}

  // A zeroed file of `bytes`.
  Descriptor ShareFile(uint64_t bytes);
  // Runs `step`, and waits until every rank has.
  void Together(const std::function<void()>& step);

 private:
  void Set(const std::string& key, const std::string& value);
  std::string Get(const std::string& key, int32_t rank);
  Descriptor ReceiveFile(const Descriptor& socket);

  const TenonCore* core_;
  const TenonGroup& group_;
  int steps_ = 0;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_
