// Translates standard input, a line at a time, through the loader that TF Serving uses.
//
//   translate VERSION_FOLDER [SIGNATURE OUTPUT] < source.txt
//
// It prints a line for each line read. An output with several values in a row has tabs between
// them. For the `score` signature, a line is a source, a tab and a translation.

#include <cstdlib>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "tensorflow/cc/saved_model/loader.h"
#include "tensorflow/compiler/jit/flags.h"

namespace {

using tensorflow::Tensor;

constexpr size_t kBatchSize = 32;

[[noreturn]] void Fail(const std::string& message) {
  std::cerr << "translate: " << message << "\n";
  std::exit(1);
}

void Check(const absl::Status& status) {
  if (!status.ok()) Fail(std::string(status.message()));
}

// Walks the map, since `find` would hash with this binary's seed, not the library's.
template <typename Map>
const typename Map::mapped_type& Find(const Map& map, const std::string& name) {
  std::string names;
  for (const auto& entry : map) {
    if (entry.first == name) return entry.second;
    if (entry.first.rfind("__", 0) != 0) names += " " + entry.first;
  }
  Fail("the export has no " + name + ". It has:" + names);
}

std::vector<std::pair<std::string, Tensor>> MakeInputs(const tensorflow::SignatureDef& signature,
                                                       const std::vector<std::string>& lines) {
  const tensorflow::TensorShape shape({static_cast<int64_t>(lines.size())});
  Tensor text(tensorflow::DT_STRING, shape), translation(tensorflow::DT_STRING, shape);
  const bool pairs = signature.inputs_size() == 2;
  for (size_t row = 0; row < lines.size(); ++row) {
    const size_t tab = pairs ? lines[row].find('\t') : std::string::npos;
    text.flat<tensorflow::tstring>()(row) = lines[row].substr(0, tab);
    if (tab != std::string::npos) {
      translation.flat<tensorflow::tstring>()(row) = lines[row].substr(tab + 1);
    }
  }
  std::vector<std::pair<std::string, Tensor>> inputs;
  inputs.emplace_back(Find(signature.inputs(), "text").name(), text);
  if (pairs) inputs.emplace_back(Find(signature.inputs(), "translation").name(), translation);
  return inputs;
}

template <typename T>
void PrintRows(const Tensor& output) {
  const auto values = output.flat<T>();
  const int64_t width = output.NumElements() / output.dim_size(0);
  for (int64_t i = 0; i < output.NumElements(); ++i) {
    std::cout << values(i) << ((i + 1) % width ? '\t' : '\n');
  }
}

void Print(const Tensor& output) {
  switch (output.dtype()) {
    case tensorflow::DT_STRING: return PrintRows<tensorflow::tstring>(output);
    case tensorflow::DT_FLOAT: return PrintRows<float>(output);
    case tensorflow::DT_INT32: return PrintRows<int32_t>(output);
    case tensorflow::DT_BOOL: return PrintRows<bool>(output);
    default: Fail("this output's type cannot be printed");
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 && argc != 4) {
    std::cerr << "usage: translate VERSION_FOLDER [SIGNATURE OUTPUT] < source.txt\n";
    return 2;
  }
  tensorflow::DisableXlaCompilation();
  tensorflow::SavedModelBundleLite bundle;
  Check(tensorflow::LoadSavedModel({}, {}, argv[1], {"serve"}, &bundle));
  const auto& signature = Find(bundle.GetSignatures(), argc == 4 ? argv[2] : "serving_default");
  const std::string fetch = Find(signature.outputs(), argc == 4 ? argv[3] : "translation").name();

  std::cout.precision(9);
  while (std::cin) {
    std::vector<std::string> lines;
    for (std::string line; lines.size() < kBatchSize && std::getline(std::cin, line);) {
      lines.push_back(line);
    }
    if (lines.empty()) break;
    std::vector<Tensor> outputs;
    Check(bundle.GetSession()->Run(MakeInputs(signature, lines), {fetch}, {}, &outputs));
    Print(outputs[0]);
  }
  if (!std::cout.flush()) Fail("cannot write the results");
}
