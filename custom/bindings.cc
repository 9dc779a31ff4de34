#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <tenon/handles.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>
#include <tuple>

#include "custom/access.h"

namespace tenon {
namespace {

namespace py = pybind11;

uintptr_t Number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

auto Describe(const at::Tensor& tensor, bool write) {
  const TenonBuffer buffer = BufferOf(tensor, write ? Access::kWrite : Access::kRead);
  return std::tuple(Number(buffer.memory), buffer.offset, buffer.device, Number(buffer.address));
}

// Python says when the work ends, which its collector would not.
struct Scope {
  std::optional<ExternalWork> work;
};

auto Begin(Scope& scope, const std::string& name, c10::DeviceIndex device) {
  const ExternalWork& work =
      scope.work.emplace(name.c_str(), c10::Device(c10::kPrivateUse1, device));
  return std::tuple(Number(work.context()), work.launch()->device, Number(work.launch()->stream),
                    work.native_stream());
}

}  // namespace

void BindCustom(py::module_ module) {
  RegisterHandles();
  module.def("buffer_of", torch::wrap_pybind_function_no_gil(Describe));
  module.def("why_no_buffer", [](const at::Tensor& tensor) { return WhyNoBuffer(tensor); });
  py::class_<Scope>(module, "Scope")
      .def(py::init<>())
      .def("begin", torch::wrap_pybind_function_no_gil(Begin))
      .def(
          "end", [](Scope& scope) { scope.work.reset(); },
          py::call_guard<py::gil_scoped_release>());
}

}  // namespace tenon
