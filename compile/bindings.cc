#include <pybind11/pybind11.h>

#include <string>

#include "device/stream/trace.h"

namespace tenon {
namespace {

namespace py = pybind11;

// Runs host code in the place of the current stream's next work.
void RunGenerated(c10::DeviceIndex device, const std::string& name, const py::object& kernel,
                  const py::tuple& arguments) {
  // Saved artifacts can bring generated code here without a compilation.
  TORCH_CHECK(UseDriver().host_addressable, name, " was compiled for memory that the host can ",
              "address, and the ", UseDriver().name, " driver has none. Compile the model again.");
  const Stream stream = Stream::Current(device);
  const TracedWork traced(stream, name.c_str(), WorkKind::kGenerated);
  const Caller caller = Caller::Current();
  if (!stream.Query()) {
    const py::gil_scoped_release no_gil;
    stream.Drain();
  }
  stream.ThrowIfSpoiled(caller, Wait::kImplicit);
  kernel(*arguments);
}

}  // namespace

void BindCompile(py::module_ module) { module.def("run_generated", RunGenerated); }

}  // namespace tenon
