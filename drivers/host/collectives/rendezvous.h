// How the ranks of a group come to hold one file of memory. Rank 0 makes an anonymous file and
// passes it over an abstract socket, to peers of its own user only. So nothing ever has a name that
// could outlive the job, and the ranks are on one machine exactly when this works.
#ifndef TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_
#define TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_

#include <cstdint>
#include <functional>
#include <string>

#include "drivers/common/file_descriptor.h"
#include "tenon/driver.h"

namespace tenon::host {

using drivers::FileDescriptor;

// Passes on a system call's result, or throws "cannot `action`" with errno's text.
int CheckSystem(int64_t result, const char* action);
uint64_t RandomWord();

// Every rank makes the same calls. What goes wrong on any throws TENON_DECLINED on all.
class Rendezvous {
 public:
  Rendezvous(const TenonCore* core, const TenonGroup& group) : core_(core), group_(group) {}

  // A zeroed file of `bytes`.
  FileDescriptor ShareFile(uint64_t bytes);
  // Runs `step`, and waits until every rank has.
  void RunOnAllRanks(const std::function<void()>& step);

 private:
  void Set(const std::string& key, const std::string& value);
  std::string Get(const std::string& key, const std::string& writer);
  FileDescriptor ReceiveFile(const FileDescriptor& socket);

  const TenonCore* core_;
  const TenonGroup& group_;
  int steps_ = 0;
};

}  // namespace tenon::host

#endif  // TENON_DRIVERS_HOST_COLLECTIVES_RENDEZVOUS_H_
