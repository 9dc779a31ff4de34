// Use of the runtime from many threads at once.
#include <thread>

#include "sdk/conformance/suites.h"

namespace tenon::conformance {
namespace {

void OnThreads(const std::function<void(int)>& body) {
  const std::jthread threads[] = {std::jthread(body, 0), std::jthread(body, 1),
                                  std::jthread(body, 2), std::jthread(body, 3)};
}

void ThreadsShareAStream(Session& session) {
  const TenonLaunch shared = session.NewLaunch();
  OnThreads([&](int thread) {
    const TenonLaunch own = session.NewLaunch();
    TenonEvent* event = session.NewEvent();
    const TenonBuffer buffer = session.Allocate(4000);
    for (int round = 0; round < 50; ++round) {
      const Bytes data = RandomBytes(thread * 100 + round, 4000);
      session.Copy(shared, buffer, HostBuffer(data.data()), data.size());
      session.Record(event, shared);
      session.QueueWait(own, event);
      ExpectBytes(session.Download<char>(own, buffer, data.size()), data,
                  "data that four threads hand over from one stream");
    }
  });
}

void ThreadsMakeHandles(Session& session) {
  OnThreads([&](int thread) {
    const int32_t device = thread % session.device_count;
    for (int round = 0; round < 8; ++round) {
      const TenonLaunch launch = session.NewLaunch(device);
      for (int i = 0; i < 8; ++i) {
        const Bytes data = RandomBytes(thread * 100 + round * 8 + i, 1000 << i);
        const TenonBuffer buffer = session.Upload(launch, data);
        session.Record(session.NewEvent(false, device), launch);
        ExpectBytes(session.Download<char>(launch, buffer, data.size()), data,
                    "memory that four threads allocate and release");
        session.Release(buffer);
      }
    }
  });
}

}  // namespace

Checks ThreadChecks() {
  return {
      {"threads.share_a_stream", ThreadsShareAStream},
      {"threads.make_handles", ThreadsMakeHandles},
  };
}

}  // namespace tenon::conformance
