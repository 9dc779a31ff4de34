// Work that Tenon's own threads do for the user, such as an asynchronous collective.
//
// Such work reaches a stream some time after the user's call has returned. If the user synchronizes
// the device in between, every stream may be idle and the result still missing. So the call
// announces the work, and synchronizing first waits until all announced work is on a stream.
#ifndef TENON_DEVICE_STREAM_BACKGROUND_WORK_H_
#define TENON_DEVICE_STREAM_BACKGROUND_WORK_H_

#include <memory>

namespace tenon {

// The work counts as queued once the result is dropped.
std::shared_ptr<void> AnnounceWork(int device);
// Waits for what has been announced so far. Ctrl-C ends the wait.
void AwaitAnnouncedWork(int device);

// The same for a message that waits only for its own data. Loading a kernel may wait for a receive
// that is on the device, and keep the send that would answer it off the device meanwhile. So a load
// first lets such messages start. That wait ends after a few seconds, and does not throw.
std::shared_ptr<void> AnnounceImminentMessage();
void AwaitImminentMessages();

}  // namespace tenon

#endif  // TENON_DEVICE_STREAM_BACKGROUND_WORK_H_
