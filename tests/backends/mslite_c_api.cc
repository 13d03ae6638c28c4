// The part of a release package's C API that bisect-nn calls, on the real runtime inside the Python wheel.
// With DUMP_TO set, it also writes each kernel's tensors under the names that the `benchmark` program gives them.
#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>

#include "include/api/context.h"
#include "include/api/model.h"

using namespace mindspore;
using Tensors = std::vector<MSTensor>;

struct Handles {
  size_t count;
  MSTensor **tensors;
};

static Handles handles_of(const Tensors &tensors) {
  Handles handles{tensors.size(), new MSTensor *[tensors.size()]};
  for (size_t k = 0; k < tensors.size(); k++) handles.tensors[k] = new MSTensor(tensors[k]);
  return handles;
}

static bool dump(Tensors tensors, std::string node, const std::string &role) {
  static std::map<int, std::string> types{{30, "Bool"}, {34, "Int32"}, {43, "Float32"}};
  static std::map<int, std::string> layouts{{NCHW, "_NCHW.bin"}, {NHWC, "_NHWC.bin"}, {KHWC, "_KHWC.bin"}};
  if (!getenv("DUMP_TO")) return true;
  std::replace(node.begin(), node.end(), '/', '.');
  for (size_t k = 0; k < tensors.size(); k++) {
    auto name = node + "_" + role + "_" + std::to_string(k) + "_shape_";
    for (auto dim : tensors[k].Shape()) name += std::to_string(dim) + "_";
    name += types[static_cast<int>(tensors[k].DataType())] + layouts[tensors[k].format()] + ".bin";
    std::ofstream file(getenv("DUMP_TO") + ("/" + name), std::ios::binary);
    file.write(static_cast<char *>(tensors[k].MutableData()), tensors[k].DataSize());
  }
  return true;
}

extern "C" {
void *MSModelCreate() { return new Model; }
void *MSContextCreate() { return new Context; }
void *MSDeviceInfoCreate(int) { return new CPUDeviceInfo; }
void MSContextAddDeviceInfo(Context *context, CPUDeviceInfo *cpu) { context->MutableDeviceInfo().emplace_back(cpu); }
int MSModelBuildFromFile(Model *model, const char *path, int, Context *context) {
  return model->Build(path, kMindIR_Lite, std::shared_ptr<Context>(context)).StatusCode();
}
Handles MSModelGetInputs(Model *model) { return handles_of(model->GetInputs()); }
int MSModelPredict(Model *model, Handles given, Handles *results, void *, void *) {
  Tensors inputs, outputs;
  for (size_t k = 0; k < given.count; k++) inputs.push_back(*given.tensors[k]);
  auto before = [](auto &in, auto &, auto &kernel) { return dump(in, kernel.node_name, "input"); };
  auto after = [](auto &, auto &out, auto &kernel) { return dump(out, kernel.node_name, "output"); };
  auto status = model->Predict(inputs, &outputs, before, after);
  *results = handles_of(outputs);
  return status.StatusCode();
}
const char *MSTensorGetName(MSTensor *tensor) { return (new std::string(tensor->Name()))->c_str(); }
int MSTensorGetDataType(MSTensor *tensor) { return static_cast<int>(tensor->DataType()); }
size_t MSTensorGetDataSize(MSTensor *tensor) { return tensor->DataSize(); }
void *MSTensorGetMutableData(MSTensor *tensor) { return tensor->MutableData(); }
const int64_t *MSTensorGetShape(MSTensor *tensor, size_t *rank) {
  *rank = tensor->Shape().size();
  return tensor->Shape().data();
}
}
