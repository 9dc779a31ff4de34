// The agent's parts are headers, so that torch's heavy RPC headers are compiled only once.
#include <pybind11/pybind11.h>

#include "rpc/agent.h"

namespace tenon {

void BindRpc(pybind11::module_ module) {
  pybind11::module_::import("torch.distributed.rpc");
  const pybind11::class_<Agent, rpc::TensorPipeAgent, std::shared_ptr<Agent>> type(module, "Agent");
  module.def("make_agent", MakeAgent, pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace tenon
