#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include "device/memory/allocator.h"
#include "device/stream/late_failures.h"
#include "distributed/process_group.h"

namespace tenon {
namespace {

// split_group copies a backend's options, which torch's own base class does not allow.
struct CopyableOptions final : c10d::Backend::Options {
  explicit CopyableOptions(const Options& options) : Options(options.backend, options.timeout) {}
};

}  // namespace

void BindDistributed(pybind11::module_ module) {
  using py::literals::operator""_a;
  using Group = ProcessGroupTenon;
  const py::call_guard<py::gil_scoped_release> no_gil;
  module.def(
      "discard_failures",
      [] {
        for (const c10::DeviceIndex device : DevicesInUse()) DrainDevice(device);
        AcknowledgeOwnFailures();
      },
      no_gil);
  module.def("as_batch", [](const py::function& call) {
    py::object result;
    Group::AsBatch([&] { result = call(); });
    return result;
  });
  // Each target's storage takes over the bytes of its source's, which is left empty.
  module.def("move_storages", [](const Tensors& targets, const Tensors& sources) {
    for (size_t i = 0; i < targets.size(); ++i) {
      const c10::Storage &to = targets[i].storage(), &from = sources.at(i).storage();
      to.set_data_ptr(from.set_data_ptr(c10::DataPtr(nullptr, from.device())));
      to.set_nbytes(from.nbytes());
      from.set_nbytes(0);
    }
  });
  py::class_<CopyableOptions, Group::Options, c10::intrusive_ptr<CopyableOptions>>(module,
                                                                                   "Options")
      .def("__deepcopy__", [](const CopyableOptions& options, const py::dict& /*memo*/) {
        return c10::make_intrusive<CopyableOptions>(options);
      });
  py::class_<Group, c10d::Backend, c10::intrusive_ptr<Group>>(std::move(module),
                                                              "ProcessGroupTenon")
      .def(py::init([](const std::string& name, int rank, int world, Milliseconds timeout) {
        return c10::make_intrusive<Group>(Membership{name, rank, world, timeout});
      }))
      .def_property_readonly(
          "options",
          [](Group& group) {
            return c10::make_intrusive<CopyableOptions>(*group.getBackendOptions());
          })
      .def_static(
          "_set_group_maker",
          [](const std::function<c10::intrusive_ptr<Group>(const Group::StorePtr&, std::string, int,
                                                           int, Milliseconds,
                                                           c10::intrusive_ptr<Group>, int)>& make) {
            Group::SetGroupMaker([make](const Group::StorePtr& store, const Membership& group,
                                        c10::intrusive_ptr<Group> parent, int color) {
              return make(store, group.name, group.rank, group.world, group.timeout,
                          std::move(parent), color);
            });
          })
      // new_group calls it on the ranks that it leaves out, and splits nothing here.
      .def("perform_nocolor_split", [](const Group& /*group*/, const py::object& /*device*/) {})
      .def("_connect", &Group::Connect, no_gil)
      .def(
          "_flush", [](Group& group) { return group.Flush(FlushMode::kFull); }, no_gil)
      .def(
          "_flush_briefly", [](Group& group) { return group.Flush(FlushMode::kBrief); }, no_gil)
      .def("_abandon", &Group::Abandon, no_gil)
      .def("_has_failed", [](Group& group) { return group.getError() != c10d::ErrorType::SUCCESS; })
      .def("_leave", &Group::Leave, no_gil)
      .def("_rejoin", &Group::Rejoin, no_gil)
      .def("_disconnect", &Group::Disconnect, no_gil)
      .def("_takes_batches", &Group::takes_batches)
      .def("_transport", &Group::TransportName, no_gil)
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
