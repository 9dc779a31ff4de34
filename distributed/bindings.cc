#include "distributed/bindings.h"

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include "distributed/process_group.h"

namespace tenon {

void BindDistributed(pybind11::module_ module) {
  using py::literals::operator""_a;
  using Group = ProcessGroupTenon;
  const py::call_guard<py::gil_scoped_release> no_gil;
  py::class_<Group, c10d::Backend, c10::intrusive_ptr<Group>>(std::move(module),
                                                              "ProcessGroupTenon")
      .def(py::init([](const std::string& name, int rank, int world, Milliseconds timeout) {
        return c10::make_intrusive<Group>(Membership{name, rank, world, timeout});
      }))
      .def_property_readonly("options", &Group::getBackendOptions)
      .def("_connect", &Group::Connect, no_gil)
      .def(
          "_flush", [](Group& group) { return group.Flush(Patience::kFull); }, no_gil)
      .def(
          "_flush_briefly", [](Group& group) { return group.Flush(Patience::kBrief); }, no_gil)
      .def("_abandon", &Group::Abandon, no_gil)
      .def("_disconnect", &Group::Disconnect, no_gil)
      .def("_served_by_driver", &Group::ServedByDriver, no_gil)
      .def("_recent_calls", [](const Group& group) {
        py::list calls;
        for (const CallRecord& call : group.RecentCalls()) {
          calls.append(py::dict("collective"_a = call.collective, "sequence"_a = call.sequence,
                                "detail"_a = call.detail, "device"_a = call.device,
                                "state"_a = call.state, "seconds"_a = call.seconds,
                                "started_seconds_ago"_a = call.started_seconds_ago));
        }
        return calls;
      });
}

}  // namespace tenon
